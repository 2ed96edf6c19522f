//! A script that runs in a pod, with its streams. Unlike a container's own output, an exec's enters no log.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use kube::api::{AttachParams, AttachedProcess};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, SimplexStream, WriteHalf},
    time::timeout,
};
use tokio_util::{
    codec::{FramedWrite, LengthDelimitedCodec},
    io::ReaderStream,
};

use super::{PATIENCE, call, parcel, pods::Held, spec::MAIN};
use crate::{
    core::text,
    link::{BEAT, BUNDLE, Duplex, SILENCE},
};

const BUFFER: usize = 32 << 10;
/// The image is not trusted to be brief.
const ANSWER_LIMIT: u64 = 64 << 10;

pub struct Exec {
    process: AttachedProcess,
    stdin: WriteHalf<SimplexStream>,
    stdout: BufReader<ReadHalf<SimplexStream>>,
    stderr: ReadHalf<SimplexStream>,
}

/// The end of what a worker wrote to stderr.
#[derive(Clone, Default)]
pub struct LastWords(Arc<Mutex<String>>);

impl LastWords {
    pub fn get(&self) -> String {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).trim().to_owned()
    }

    fn add(&self, bytes: &[u8]) {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *kept = text::tail(&format!("{kept}{}", String::from_utf8_lossy(bytes).replace('\0', "")), 2000).into_owned();
    }
}

impl Exec {
    pub async fn open(pod: &Held, script: &str) -> Result<Self> {
        let streams = AttachParams::default().container(MAIN).stdin(true);
        let streams = streams.max_stdin_buf_size(BUFFER).max_stdout_buf_size(BUFFER);
        let exec = pod.cluster.pods.exec(&pod.name, ["sh", "-c", script], &streams);
        let mut process = call(exec).await.context("cannot run a command in a pod")?;
        let ((stdin, stdout), stderr) =
            process.stdin().zip(process.stdout()).zip(process.stderr()).context("an exec lacks a stream")?;
        Ok(Self { process, stdin, stdout: BufReader::new(stdout), stderr })
    }

    /// Puts the bundle into a pod, and starts `atoll worker` there with these arguments.
    pub async fn worker(pod: &Held, parcel: &Bytes, arguments: &str) -> Result<Self> {
        let unpack = parcel::unpack();
        let script =
            format!("echo $$ >{BUNDLE}/pid && ({unpack}) && echo ready && exec sh {BUNDLE}/start worker {arguments}");
        let mut exec = Self::open(pod, &script).await?;
        let Self { stdin, stdout, stderr, .. } = &mut exec;
        let send = async {
            stdin.write_all(parcel).await?;
            std::future::pending().await
        };
        // A write never learns that the script has ended, so it is the answer that is waited for.
        let delivery = async {
            tokio::select! { failed = send => failed, answer = line(stdout, stderr) => answer }
        };
        let answer = timeout(pod.cluster.config.kubernetes.start_timeout, delivery).await;
        ensure!(
            answer.map_err(Into::into).flatten().context("cannot put the worker into a pod")? == "ready",
            "a pod spoke out of turn"
        );
        Ok(exec)
    }

    /// Sends a line.
    pub async fn say(&mut self, line: &str) -> Result<()> {
        Ok(self.stdin.write_all(format!("{line}\n").as_bytes()).await?)
    }

    pub async fn answer(&mut self) -> Result<String> {
        timeout(PATIENCE, line(&mut self.stdout, &mut self.stderr)).await.context("a pod does not answer")?
    }

    /// All that the script printed, if it ran to its end with success.
    pub async fn finish(mut self) -> Result<String> {
        let status = self.process.take_status().context("an exec lacks a status")?;
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let (mut stdout, mut stderr) = (self.stdout.take(ANSWER_LIMIT), self.stderr.take(ANSWER_LIMIT));
        let ending = async { tokio::join!(status, stdout.read_to_end(&mut output), stderr.read_to_end(&mut errors)).0 };
        let status = timeout(PATIENCE, ending).await.ok().flatten().context("a command in a pod did not end")?;
        let (cause, errors) = (status.message.unwrap_or_default(), String::from_utf8_lossy(&errors));
        ensure!(status.status.as_deref() == Some("Success"), "a command in a pod failed: {cause} {}", errors.trim());
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    /// The link to `atoll worker pod`. A machine that vanishes closes no connection, so both ends send
    /// heartbeats: empty frames on stdin, and zero bytes on stderr.
    pub fn into_link(self) -> (Box<dyn Duplex>, LastWords) {
        let Self { process, stdin, mut stdout, stderr } = self;
        let ((near, far), last_words) = (tokio::io::duplex(BUFFER), LastWords::default());
        let ((orders, mut reports), kept) = (tokio::io::split(far), last_words.clone());
        let send = async move {
            let (mut orders, mut frames) =
                (ReaderStream::new(orders), FramedWrite::new(stdin, LengthDelimitedCodec::new()));
            while let Some(Ok(bytes)) = timeout(BEAT, orders.next()).await.unwrap_or(Some(Ok(Bytes::new())))
                && frames.send(bytes).await.is_ok()
            {}
        };
        let listen = async move {
            let mut stderr = ReaderStream::with_capacity(stderr, 512);
            while let Ok(heard) = timeout(SILENCE, stderr.next()).await {
                match heard {
                    Some(Ok(bytes)) => kept.add(&bytes),
                    // Stdout ends next, and may still hold a checkpoint.
                    _ => std::future::pending().await,
                }
            }
        };
        tokio::spawn(async move {
            tokio::select! { biased; () = listen => {}, _ = tokio::io::copy_buf(&mut stdout, &mut reports) => {}, () = send => {} }
            drop(process);
        });
        (Box::new(near), last_words)
    }
}

/// The next line of stdout. If there is none, the error is what stderr says.
async fn line(stdout: &mut BufReader<ReadHalf<SimplexStream>>, stderr: &mut ReadHalf<SimplexStream>) -> Result<String> {
    let mut line = String::new();
    if stdout.take(ANSWER_LIMIT).read_line(&mut line).await? == 0 {
        stderr.take(ANSWER_LIMIT).read_to_string(&mut line).await?;
        return Err(anyhow!("the command ended. {}", line.trim()));
    }
    Ok(line.trim_end().to_owned())
}
