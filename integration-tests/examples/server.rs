//! A tokio server loop in which urgent requests overtake batch work.
//!
//! The loop only queues work, and a task for each request awaits its result, so no thread waits for
//! the GPU. `cargo run --release --example server -- cuda` runs it on a GPU; with no argument it
//! runs on the mock.

mod common;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use common::{Stretcher, stretched};
use stream_core::mock::{self, Config};
use stream_core::{Device, Priority, Runtime, Stream, StreamOptions, TimedEvent};
use tokio::sync::{mpsc, oneshot};

const BATCH_STREAMS: usize = 4;
const BATCH_JOBS: usize = 12;
const URGENT_JOBS: usize = 3;

/// The size of a request.
#[derive(Clone, Copy)]
struct Job {
    keys: usize,
    rounds: u32,
}

const URGENT: Job = Job { keys: 100, rounds: 100 };
const BATCH_ON_GPU: Job = Job { keys: 1 << 20, rounds: 40_000 };
const BATCH_ON_MOCK: Job = Job { keys: 500, rounds: 400 };

struct Request {
    keys: Vec<u32>,
    rounds: u32,
    urgent: bool,
    reply: oneshot::Sender<Result<Reply>>,
}

struct Reply {
    values: Vec<u32>,
    /// When the device finished the kernel, since the server started.
    finished: Duration,
}

struct Server {
    kernel: Stretcher,
    urgent: Stream,
    batch: Vec<Stream>,
    started: Arc<TimedEvent>,
}

impl Server {
    fn new(device: &Device, priority: Priority) -> Result<Self> {
        let urgent = device.stream_with(StreamOptions::new().name("urgent").priority(priority))?;
        let batch = |i| device.stream_with(StreamOptions::new().name(format!("batch {i}")));
        let batch = (0..BATCH_STREAMS).map(batch).collect::<Result<_, _>>()?;
        let kernel = Stretcher::load(device)?;
        let started = Arc::new(urgent.record_timed()?);
        started.event().synchronize()?;
        Ok(Self { kernel, urgent, batch, started })
    }

    /// Serves until every sender is gone. A request that fails harms no other.
    async fn serve(mut self, mut requests: mpsc::Receiver<Request>) {
        while let Some(Request { keys, rounds, urgent, reply }) = requests.recv().await {
            if urgent {
                answer(reply, self.queue_urgent(&keys, rounds));
            } else {
                answer(reply, self.queue_batch(&keys, rounds));
            }
        }
    }

    /// Copies between host and device ignore priority, and could queue behind a batch job's. So the
    /// kernel works on pinned host memory, which for a small request is quick.
    fn queue_urgent(
        &self,
        keys: &[u32],
        rounds: u32,
    ) -> Result<impl Future<Output = Result<Reply>> + use<>> {
        let values = self.urgent.device().pinned(keys.len())?;
        values.write()?.copy_from_slice(keys);
        self.kernel.run(&self.urgent, &values, &values, rounds)?;
        let (started, finished) = (self.started.clone(), self.urgent.record_timed()?);
        let done = self.urgent.completion();
        Ok(async move {
            done.await?;
            Ok(Reply {
                values: values.read()?.to_vec(),
                finished: finished.elapsed_since(&started)?,
            })
        })
    }

    fn queue_batch(
        &mut self,
        keys: &[u32],
        rounds: u32,
    ) -> Result<impl Future<Output = Result<Reply>> + use<>> {
        self.batch.rotate_left(1);
        let stream = &self.batch[0];
        // It is dropped here, and freed when the device is done with it.
        let buffer = stream.upload(keys)?;
        self.kernel.run(stream, &buffer, &buffer, rounds)?;
        let (started, finished) = (self.started.clone(), stream.record_timed()?);
        let download = stream.download_async(&buffer);
        Ok(async move {
            let values = download.await?;
            Ok(Reply { values, finished: finished.elapsed_since(&started)? })
        })
    }
}

/// Sends the reply, from a task of its own, once the work is done.
fn answer(
    reply: oneshot::Sender<Result<Reply>>,
    queued: Result<impl Future<Output = Result<Reply>> + Send + 'static>,
) {
    // The client may have gone away, and then nobody needs the reply.
    tokio::spawn(async move { _ = reply.send(async { queued?.await }.await) });
}

/// When each request of a burst finished.
struct Outcome {
    batch: Vec<Duration>,
    urgent: Vec<Duration>,
}

impl Outcome {
    /// For each urgent request, how many batch jobs finished after it.
    fn overtaken(&self) -> Vec<usize> {
        self.urgent.iter().map(|at| self.batch.iter().filter(|&job| job > at).count()).collect()
    }
}

/// Sends a backlog of batch jobs and then urgent ones to a new server, and checks each reply.
async fn burst(device: &Device, priority: Priority, batch: Job) -> Result<Outcome> {
    // A request's keys repeat, so that the host can check them from a small table.
    const PERIOD: usize = 31;
    let (sender, receiver) = mpsc::channel(BATCH_JOBS + URGENT_JOBS);
    let mut pending = Vec::new();
    for i in 0..BATCH_JOBS + URGENT_JOBS {
        let urgent = i >= BATCH_JOBS;
        let Job { keys, rounds } = if urgent { URGENT } else { batch };
        let distinct = (i * PERIOD) as u32..((i + 1) * PERIOD) as u32;
        let table: Vec<u32> = distinct.clone().map(|key| stretched(key, rounds)).collect();
        let (reply, replied) = oneshot::channel();
        pending.push((replied, table, keys));
        sender
            .send(Request { keys: distinct.cycle().take(keys).collect(), rounds, urgent, reply })
            .await?;
    }
    drop(sender);
    tokio::spawn(Server::new(device, priority)?.serve(receiver)).await?;

    let mut times = Vec::new();
    for (replied, table, len) in pending {
        let Reply { values, finished } = replied.await??;
        ensure!(values.iter().eq(table.iter().cycle().take(len)), "a reply is wrong");
        times.push(finished);
    }
    Ok(Outcome { urgent: times.split_off(BATCH_JOBS), batch: times })
}

/// A mock that runs one kernel at a time, as a GPU does when each fills it.
fn simulated() -> Result<Runtime> {
    Ok(mock::runtime(&Config::new().concurrency(1).launch_cost(Duration::from_micros(1)))?.0)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|arg| arg == "cuda");
    let (runtime, batch) =
        if on_gpu { (Runtime::cuda()?, BATCH_ON_GPU) } else { (simulated()?, BATCH_ON_MOCK) };
    let device = runtime.device(0)?;
    let mark = if runtime.is_simulated() { " (simulated)" } else { "" };
    // The first burst pays for the driver's set-up, and for pinned memory.
    burst(&device, Priority::HIGHEST, batch).await?;
    println!("{}: {BATCH_JOBS} batch jobs, then {URGENT_JOBS} urgent ones", device.name());
    for (name, priority) in [("normal", Priority::NORMAL), ("highest", Priority::HIGHEST)] {
        let outcome = burst(&device, priority, batch).await?;
        let (urgent, overtaken) = (&outcome.urgent, outcome.overtaken());
        println!(
            "  at {name} priority they finish at {urgent:.2?}{mark}, ahead of {overtaken:?} jobs"
        );
    }
    if runtime.is_simulated() {
        runtime.assert_clean();
    }
    println!("Every reply was correct.");
    Ok(())
}

#[tokio::test]
async fn urgent_requests_wait_only_for_the_running_kernel() -> Result<()> {
    let runtime = simulated()?;
    let device = runtime.device(0)?;
    // Each waits its turn behind a kernel of every batch stream.
    let normal = burst(&device, Priority::NORMAL, BATCH_ON_MOCK).await?;
    assert_eq!(normal.overtaken(), [8, 4, 0]);
    // Only the kernel that had started is ahead of them, as none is ever preempted.
    let highest = burst(&device, Priority::HIGHEST, BATCH_ON_MOCK).await?;
    assert_eq!(highest.overtaken(), [11, 11, 11]);
    runtime.assert_clean();
    Ok(())
}
