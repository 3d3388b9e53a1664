//! Retrying work whose daemon was lost. Transfers and all other calls are retried by the rules here.

use tokio_util::sync::CancellationToken;

use super::{Daemons, Destination, Target};
use crate::model::{Error, Result, cancellable};

/// Stop after this many attempts on restarted daemons: the work may be what crashes them.
pub(super) const MAX_ATTEMPTS: usize = 20;

/// The sequence of attempts at one piece of work. The caller runs the work on the target that `next`
/// returns, and reports an error to `retry_after`, until the work succeeds or either method fails.
///
/// After a loss, work that can go to any daemon first fails over, once for each other daemon. From then on
/// it waits for the lost daemon to restart.
pub(crate) struct Attempts<'a> {
    daemons: &'a Daemons,
    destination: Destination<'a>,
    cancel: &'a CancellationToken,
    failovers_left: usize,
    restarts_left: usize,
    step: Step,
}

/// What must happen before the next attempt.
enum Step {
    Start,
    /// Wait until this connection is given up, or a daemon that is still stopping would be chosen again.
    FailOver(Target),
    WaitForRestart(Target),
}

impl<'a> Attempts<'a> {
    pub fn new(daemons: &'a Daemons, destination: Destination<'a>, cancel: &'a CancellationToken) -> Self {
        let failovers_left = if let Destination::Daemon(_) = destination { 0 } else { daemons.count() - 1 };
        Self {
            daemons,
            destination,
            cancel,
            failovers_left,
            restarts_left: MAX_ATTEMPTS - 1,
            step: Step::Start,
        }
    }

    /// Where to run the next attempt.
    pub async fn next(&mut self) -> Result<Target> {
        // The usual case needs no allocation and cannot wait.
        if let (Step::Start, &Destination::Daemon(index)) = (&self.step, &self.destination) {
            return Ok(Target::new(self.daemons.link(index)));
        }
        let find = async {
            match &self.step {
                Step::Start => {}
                Step::FailOver(lost) => _ = lost.connection.given_up().await,
                Step::WaitForRestart(lost) => lost.link.wait_for_restart(&lost.connection).await?,
            }
            self.daemons.choose(&self.destination).await
        };
        // Boxed to keep the task of an ordinary transfer small.
        cancellable(self.cancel, Box::pin(find)).await?
    }

    /// Returns `Ok` if the work should be tried again, and otherwise the error. Nothing that the failed
    /// attempt started may still be running.
    pub fn retry_after(&mut self, target: Target, error: &Error) -> Result<()> {
        if !error.is_daemon_lost || target.options().reconnect.is_zero() || self.restarts_left == 0 {
            return Err(error.clone());
        }
        if self.failovers_left > 0 {
            (self.failovers_left, self.step) = (self.failovers_left - 1, Step::FailOver(target));
        } else {
            (self.restarts_left, self.step) = (self.restarts_left - 1, Step::WaitForRestart(target));
        }
        Ok(())
    }
}

/// Runs through the [`Attempts`] at a call that can always be repeated and is never cancelled.
pub(crate) async fn retry<T, F: Future<Output = Result<T>>>(
    daemons: &Daemons,
    destination: Destination<'_>,
    call: impl Fn(Target) -> F,
) -> Result<T> {
    let never = CancellationToken::new();
    let mut attempts = Attempts::new(daemons, destination, &never);
    loop {
        let target = attempts.next().await?;
        match call(target.clone()).await {
            Ok(value) => return Ok(value),
            Err(error) => attempts.retry_after(target, &error)?,
        }
    }
}
