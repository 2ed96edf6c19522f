//! A real Kubernetes cluster from `scripts/cluster`, and a namespace in it for each test.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::{Shutdown, TcpListener, TcpStream},
    os::unix::net::UnixStream,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use serde_json::Value;
use tempfile::TempDir;

use super::repo::{Ended, IMAGE, Repo, tools};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Runs beside the cluster, whose network is its own, and lets the API server be reached through a socket file.
/// It ends when its stdin closes, so the cluster never outlives the tests.
const HOST: &str = r#"cd "$1"
kubectl apply -k "$2/deploy/kubernetes" >/dev/null
kubectl config view --flatten -o json >admin.json
socat UNIX-LISTEN:api,fork,mode=666 TCP:localhost:6443,nodelay 2>/dev/null &
until [ -S api ]; do sleep 0.1; done
echo up
read -r _ || rm -rf "$1""#;

pub struct Cluster {
    script: Child,
    folder: TempDir,
}

impl Cluster {
    /// The one that the tests share. Its pods reach nothing.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Cluster> = LazyLock::new(|| Cluster::start(&[]));
        &SHARED
    }

    pub fn start(flags: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        let mut script = Command::new(format!("{ROOT}/scripts/cluster"));
        script.env_clear().envs(std::env::vars().filter(|(name, _)| ["PATH", "DOCKER_HOST"].contains(&name.as_str())));
        script.env("HOME", folder.path()).env("XDG_CACHE_HOME", tools().parent().unwrap());
        script.args(flags).args([IMAGE, "sh", "-ec", HOST, "sh"]).arg(folder.path()).arg(ROOT);
        let mut script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let said = BufReader::new(script.stdout.take().unwrap()).lines().next();
        assert_eq!(said.map(Result::unwrap).as_deref(), Some("up"), "the cluster did not start");
        Self { script, folder }
    }

    /// Moves the repository's sandboxes to a new copy of the manifests' namespace. Atoll gets only the Role's token.
    pub fn host(&self, repo: &mut Repo) -> Namespace {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("test-{}", COUNT.fetch_add(1, Relaxed));
        let mut access: Value =
            serde_json::from_slice(&fs::read(self.folder.path().join("admin.json")).unwrap()).unwrap();
        let (admin, own) = (repo.home.path().join("admin.json"), repo.home.path().join("kubeconfig"));
        self.forward(&mut access);
        fs::write(&admin, access.to_string()).unwrap();
        let namespace = Namespace { name: name.clone(), admin, connections: self.forward(&mut access) };
        let manifest = fs::read_to_string(format!("{ROOT}/deploy/kubernetes/sandboxes.yaml")).unwrap();
        namespace.apply(&manifest.replace("atoll-sandboxes", &name));
        namespace.kubectl("wait --for=create --timeout=3m serviceaccount/default");
        access["users"][0]["user"]["token"] = namespace.kubectl("create token atoll -n atoll").into();
        fs::write(&own, access.to_string()).unwrap();
        repo.env.push(("KUBECONFIG".into(), own.display().to_string()));
        repo.set(&format!(
            "sandbox.backend = 'kubernetes'\n[kubernetes]\nnamespace = '{name}'\ncpu_request = 0.01\nmemory_request = '32m'"
        ));
        namespace
    }

    /// Points `access` at a new port that leads to the API server. Returns the connections made to it.
    fn forward(&self, access: &mut Value) -> Arc<Mutex<Vec<TcpStream>>> {
        let (port, socket) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.folder.path().join("api"));
        access["clusters"][0]["cluster"]["server"] = format!("https://{}", port.local_addr().unwrap()).into();
        access["clusters"][0]["cluster"]["tls-server-name"] = "localhost".into();
        let connections = Arc::<Mutex<Vec<_>>>::default();
        let made = Arc::downgrade(&connections);
        std::thread::spawn(move || {
            for near in port.incoming().flatten() {
                let far = UnixStream::connect(&socket).unwrap();
                near.set_nodelay(true).unwrap();
                made.upgrade().inspect(|made| made.lock().unwrap().push(near.try_clone().unwrap()));
                let (near_too, far_too) = (near.try_clone().unwrap(), far.try_clone().unwrap());
                std::thread::spawn(move || (relay(&near, &far), far.shutdown(Shutdown::Both)));
                std::thread::spawn(move || (relay(&far_too, &near_too), near_too.shutdown(Shutdown::Both)));
            }
        });
        connections
    }
}

/// Through a buffer: `splice` would hold a socket's lock while it waits, and stall the other direction.
fn relay(mut from: impl std::io::Read, mut to: impl std::io::Write) -> std::io::Result<u64> {
    std::io::copy(&mut from as &mut dyn std::io::Read, &mut to as &mut dyn std::io::Write)
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes its stdin.
        _ = self.script.wait();
    }
}

pub struct Namespace {
    name: String,
    admin: PathBuf,
    connections: Arc<Mutex<Vec<TcpStream>>>,
}

impl Namespace {
    /// Runs `kubectl` as the cluster's administrator.
    #[track_caller]
    pub fn kubectl(&self, args: &str) -> String {
        let mut kubectl = Command::new(tools().join("bin/kubectl"));
        kubectl.env_clear().env("KUBECONFIG", &self.admin).current_dir(self.admin.parent().unwrap());
        Ended::of(kubectl.args(["-n", &self.name]).args(args.split(' '))).expect(0).stdout.trim().to_owned()
    }

    /// Atoll must have deleted every pod. How soon one then goes is up to the kubelet.
    #[track_caller]
    pub fn expect_pods_deleted(&self) {
        let pods: serde_json::Value = serde_json::from_str(&self.kubectl("get pods -o json")).unwrap();
        let is_deleted = |pod: &serde_json::Value| pod["metadata"]["deletionTimestamp"].is_string();
        assert!(pods["items"].as_array().unwrap().iter().all(is_deleted), "{pods}");
    }

    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        fs::write(self.admin.with_file_name("manifest.yaml"), manifest).unwrap();
        self.kubectl("apply --validate=false -f manifest.yaml");
    }

    /// Breaks every connection that Atoll has to the API server.
    pub fn cut(&self) {
        self.connections.lock().unwrap().drain(..).for_each(|connection| _ = connection.shutdown(Shutdown::Both));
    }
}
