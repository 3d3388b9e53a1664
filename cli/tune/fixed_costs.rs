//! The costs of a GPU transfer that do not grow with its size: a context, an import, and the latency.

use std::{
    ffi::OsStr,
    time::{Duration, Instant},
};

use gpuferry_client::{
    Buffer, Copier, Device, FileRef, Open, Result, Route, Sharing, Transfer, WriteMode, blocking::Client,
};

use super::tournament::median;

const ROUNDS: usize = 15;

/// The methods of copying to a GPU, in the order of [`FixedCosts::latencies`].
pub const METHODS: [(Route, Copier); 3] =
    [(Route::Gds, Copier::Daemon), (Route::Staged, Copier::Daemon), (Route::Auto, Copier::Client)];

#[derive(Default)]
pub struct FixedCosts {
    /// The time to create a CUDA context. Zero if the daemon already had one, or cannot import.
    pub context: Duration,
    pub import: Duration,
    /// The latency of a 4 KiB read by each method, or `None` if the method cannot run here.
    pub latencies: [Option<Duration>; 3],
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(Duration, T)> {
    let started = Instant::now();
    work().map(|value| (started.elapsed(), value))
}

fn median_time(work: impl Fn() -> Result<()>) -> Result<Duration> {
    let seconds = (0..ROUNDS).map(|_| Ok(timed(&work)?.0.as_secs_f64())).collect::<Result<Vec<_>>>()?;
    Ok(Duration::from_secs_f64(median(seconds)))
}

/// Measures on GPU 0, with a file that is never committed. Call it before the daemon's first import.
pub fn measure(client: &Client, folder: &OsStr) -> Result<FixedCosts> {
    let (device, name) = (Device::Gpu(0), FileRef::from(folder).join("gpuferry-tune")?);
    let memory = Buffer::new(device, 2 << 20)?;
    let file = client.open(Open::write(&name, WriteMode::Atomic).device(device))?;
    client.run(Transfer::write(&file).segment(0, &Buffer::new(Device::Host, 4096)?))?;
    // The daemon initialises CUDA here, so that this is not counted as part of creating a context.
    client.describe()?;

    let mut costs = FixedCosts::default();
    let (first, is_reachable) = timed(|| client.register(&memory))?;
    if is_reachable {
        costs.import =
            median_time(|| client.release(&memory).and_then(|()| client.register(&memory)).map(drop))?;
        // A context takes hundreds of times as long as an import, so a small excess is only noise.
        costs.context =
            Some(first.saturating_sub(costs.import)).filter(|&it| it > 10 * costs.import).unwrap_or_default();
    }
    for ((route, copy), latency) in METHODS.into_iter().zip(&mut costs.latencies) {
        let read = || {
            Transfer::read(&file)
                .sharing(Sharing::Never)
                .segment(0, memory.slice(0, 4096))
                .route(route)
                .copy(copy)
        };
        *latency = match median_time(|| client.run(read()).map(drop)) {
            Err(error) if error.errno() == libc::EOPNOTSUPP => None,
            result => Some(result?),
        };
    }
    client.close(file)?;
    Ok(costs)
}
