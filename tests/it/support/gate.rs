//! Lets a test hold a sandbox at a point in its script: `gate NAME` there waits until the test lets go.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::Duration,
};

use super::repo::Repo;

pub struct Gate {
    /// Not 127.0.0.1, which a sandbox takes for its own loopback.
    pub address: String,
    arrivals: mpsc::Receiver<Visitor>,
    waiting: Vec<Visitor>,
}

/// A request that is answered when this is dropped.
pub struct Visitor {
    /// The request's line and headers.
    pub head: String,
    connection: TcpStream,
    pub reply: String,
}

impl Gate {
    pub fn new() -> Self {
        let (listener, (sender, arrivals)) = (TcpListener::bind("127.0.0.2:0").unwrap(), mpsc::channel());
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            listener.incoming().flatten().try_for_each(|connection| {
                let lines = BufReader::new(&connection).lines().map_while(Result::ok);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                sender.send(Visitor { head, connection, reply: String::new() }).map_err(drop)
            })
        });
        Self { address, arrivals, waiting: Vec::new() }
    }

    /// A gate that the repository's sandboxes may reach, at `$GATE`.
    pub fn open_to(repo: &Repo) -> Self {
        let gate = Self::new();
        repo.set(&format!("[sandbox]\nallow_hosts = ['{0}']\nenv.GATE = 'http://{0}'", gate.address));
        gate
    }

    #[track_caller]
    pub fn wait_for(&mut self, name: &str) -> Visitor {
        loop {
            match self.waiting.iter().position(|visitor| visitor.head.contains(&format!("/{name} "))) {
                Some(place) => return self.waiting.remove(place),
                None => self
                    .waiting
                    .push(self.arrivals.recv_timeout(Duration::from_mins(3)).expect("nobody came to the gate")),
            }
        }
    }

    pub fn is_untouched(&self) -> bool {
        self.waiting.is_empty() && self.arrivals.try_recv().is_err()
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        let (reply, length) = (&self.reply, self.reply.len());
        _ = write!(
            self.connection,
            "HTTP/1.1 200 OK\r\ncontent-type: text/html\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{reply}"
        );
    }
}
