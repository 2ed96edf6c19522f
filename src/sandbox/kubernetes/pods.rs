//! A pod's life: waiting for room, telling why it does not start or why it ended, and removing it.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, PostParams},
};
use tokio::time::{Instant, sleep};

use super::{
    Cluster, Refusal, call,
    spec::{Role, SERVICE, Survey},
};
use crate::{
    core::limit::LimitExceeded,
    core::{text, user_error::user_error},
};

/// Dropping it removes the pod.
pub struct Held {
    pub cluster: Cluster,
    pub name: String,
    pub address: String,
    is_counted: bool,
}

enum Stage {
    Running,
    Starting,
    /// There is no room for it, for this reason.
    Crowded(String),
    /// The kubelet will try again.
    Stuck(anyhow::Error),
    Failed(anyhow::Error),
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

fn stage(pod: Pod) -> Stage {
    let (has_ended, status) = (has_ended(&pod), pod.status.unwrap_or_default());
    if pod.metadata.deletion_timestamp.is_some() {
        return Stage::Failed(anyhow!("the pod was deleted as it started"));
    }
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    // An evicted pod's containers end too, through no fault of their own.
    if let Some(trouble) = containers.filter(|_| status.reason.is_none()).find_map(trouble) {
        return trouble;
    }
    let mut conditions = status.conditions.into_iter().flatten();
    match conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False") {
        _ if has_ended => Stage::Failed(anyhow!("the pod ended as it started. {}", status.message.unwrap_or_default())),
        Some(unplaced) => Stage::Crowded(format!("no node takes the pod: {}", unplaced.message.unwrap_or_default())),
        None if status.phase.as_deref() == Some("Running") && status.pod_ip.is_some() => Stage::Running,
        None => Stage::Starting,
    }
}

fn trouble(container: &ContainerStatus) -> Option<Stage> {
    let (state, image) = (container.state.as_ref()?, &container.image);
    let ended = state.terminated.as_ref().or(container.last_state.as_ref().and_then(|last| last.terminated.as_ref()));
    if let Some(ended) = ended {
        let words = text::tail(ended.message.as_deref().unwrap_or_default(), 2000);
        return Some(Stage::Failed(match container.name.strip_prefix(SERVICE) {
            Some(name) => user_error(
                format!("the service {name} exited, or was not ready in time\n{words}"),
                format!("fix [services.{name}]. In a pod it cannot be root: see `service_users` under [kubernetes]"),
            ),
            None if matches!(ended.reason.as_deref(), Some("StartError" | "ContainerCannotRun")) => {
                user_error(format!("{image} cannot be a sandbox: {words}"), "choose an `image` with `sh` and `git`")
            }
            None => return None,
        }));
    }
    let waiting = state.waiting.as_ref()?;
    let cause = waiting.message.as_deref().unwrap_or_default();
    let hint = "fix `image`, or `pull_secrets` under [kubernetes] if the image is private";
    match waiting.reason.as_deref()? {
        "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => {
            Some(Stage::Stuck(user_error(format!("the cluster cannot pull {image}: {cause}"), hint)))
        }
        "CreateContainerConfigError" | "CreateContainerError" => {
            Some(Stage::Stuck(anyhow!("the cluster cannot make a container of {image}: {cause}")))
        }
        _ => None,
    }
}

impl Cluster {
    /// A running pod. It waits for room as long as a sandbox of this run may yet free some.
    pub(super) async fn launch(
        &self,
        role: Role,
        image: &str,
        survey: Option<&Survey>,
        with_services: bool,
    ) -> Result<Held> {
        let (spec, limit) = (self.spec(role, image, survey, with_services)?, self.config.kubernetes.start_timeout);
        let (mut held, mut since, mut pause) = (None, Instant::now(), Duration::from_millis(100));
        loop {
            let stage = match &mut held {
                None => match self.create(spec.clone()).await {
                    Ok(created) => {
                        (held, since, pause) = (Some(created), Instant::now(), Duration::from_millis(100));
                        Stage::Starting
                    }
                    Err(error) => refused(error),
                },
                Some(held) => {
                    let pod = call(self.pods.get(&held.name)).await.context("lost a pod as it started")?;
                    held.address = pod.status.as_ref().and_then(|status| status.pod_ip.clone()).unwrap_or_default();
                    stage(pod)
                }
            };
            let (is_late, has_others) = (since.elapsed() > limit, self.running.load(Relaxed) > 0);
            let waited = humantime::format_duration(limit);
            match stage {
                Stage::Running => return held.context("the pod is gone"),
                Stage::Failed(error) => return Err(error),
                // Where other pods have got past it, it is a passing fault, such as a registry's rate limit.
                Stage::Stuck(error) if is_late || !has_others => return Err(error),
                Stage::Crowded(why) if is_late && !has_others => {
                    let hint = "make room, or fix `node_selector`, `tolerations` or the requests under [kubernetes]";
                    return Err(user_error(format!("after {waited}, {why}"), hint));
                }
                Stage::Crowded(why) => {
                    since = if has_others { Instant::now() } else { since };
                    _ = self.crowding.send(why);
                }
                Stage::Starting if is_late => {
                    let hint = format!("see `kubectl -n {} get events`, or raise `start_timeout`", self.namespace);
                    return Err(user_error(format!("a pod of {image} did not start in {waited}"), hint));
                }
                Stage::Starting | Stage::Stuck(_) => {}
            }
            sleep(pause).await;
            pause = pause.mul_f64(1.15).min(Duration::from_secs(3));
        }
    }

    async fn create(&self, spec: Pod) -> Result<Held> {
        let cluster = self.clone();
        // In a task of its own, so that a caller who stops waiting leaves no pod behind.
        let created = self.removals.spawn(async move {
            let name = call(cluster.pods.create(&PostParams::default(), &spec)).await?.name_any();
            Ok(Held { cluster, name, address: String::new(), is_counted: false })
        });
        created.await?
    }

    /// If this fails, the pod still ends, because its link has closed.
    pub(super) async fn remove(&self, name: &str) {
        let delete = async || call(self.pods.delete(name, &DeleteParams::default())).await;
        // What broke the link may have broken the pooled connection too.
        if delete().await.is_err_and(|error| !error.is::<Refusal>()) {
            _ = delete().await;
        }
    }
}

fn refused(error: anyhow::Error) -> Stage {
    let Some(Refusal { code, message }) = error.downcast_ref() else { return Stage::Failed(error) };
    match (code, message.split_once("exceeded quota: ")) {
        (403, Some((_, quota))) => Stage::Crowded(format!("the namespace's quota is full: {quota}")),
        // Pods that are made at once contend for the quota's counter, and a new quota has none yet.
        (409, _) => Stage::Starting,
        (403, _) if message.contains("status unknown for quota") => Stage::Starting,
        (400 | 403 | 404 | 422, _) => Stage::Failed(user_error(
            format!("the cluster refuses the pod: {message}"),
            "fix [kubernetes] or [sandbox]",
        )),
        _ => Stage::Failed(error),
    }
}

impl Held {
    pub fn count_as_running(&mut self) {
        self.is_counted = true;
        self.cluster.running.fetch_add(1, Relaxed);
    }

    /// The limit for which the kubelet or the kernel ended the pod. Its status takes a moment to say so.
    pub async fn limit_exceeded(&self) -> Option<LimitExceeded> {
        for _ in 0..20 {
            let pod = call(self.cluster.pods.get(&self.name)).await.ok()?;
            if pod.metadata.deletion_timestamp.is_some() || has_ended(&pod) {
                let sandbox = &self.cluster.config.sandbox;
                return overrun(&pod, LimitExceeded::Memory(sandbox.memory), LimitExceeded::Disk(sandbox.disk));
            }
            sleep(Duration::from_millis(250)).await;
        }
        None
    }
}

fn overrun(pod: &Pod, memory: LimitExceeded, disk: LimitExceeded) -> Option<LimitExceeded> {
    let status = pod.status.as_ref().filter(|_| pod.metadata.deletion_timestamp.is_none())?;
    if status.reason.as_deref() == Some("Evicted") {
        // A node that runs short evicts too, in other words, and that is not the pod's fault.
        let signs = ["exceeds the total limit of containers", "exceeded its local ephemeral storage limit"];
        return signs.iter().any(|sign| status.message.as_ref().is_some_and(|why| why.contains(sign))).then_some(disk);
    }
    let ended = status.container_statuses.as_ref()?.first()?.state.as_ref()?.terminated.as_ref()?;
    (ended.reason.as_deref() == Some("OOMKilled") && ended.exit_code != 0).then_some(memory)
}

impl Drop for Held {
    fn drop(&mut self) {
        self.cluster.running.fetch_sub(self.is_counted.into(), Relaxed);
        let (cluster, name) = (self.cluster.clone(), std::mem::take(&mut self.name));
        self.cluster.removals.spawn(async move { cluster.remove(&name).await });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::core::config::Size;

    #[test]
    fn only_a_pods_own_excess_is_an_overrun() {
        let (memory, disk) = (LimitExceeded::Memory(Size(1)), LimitExceeded::Disk(Size(2)));
        let of = |status| overrun(&serde_json::from_value(json!({ "status": status })).unwrap(), memory, disk);
        let ended = |reason| json!({ "containerStatuses": [{ "state": { "terminated": { "reason": reason, "exitCode": 137 } } }] });
        let evicted = |message| json!({ "reason": "Evicted", "message": message });
        assert_eq!((of(ended("OOMKilled")), of(ended("Error"))), (Some(memory), None));
        assert_eq!(
            of(evicted("Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.")),
            Some(disk)
        );
        assert_eq!(of(evicted("The node was low on resource: ephemeral-storage.")), None);
    }
}
