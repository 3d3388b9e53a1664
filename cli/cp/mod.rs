//! `gpuferry cp`.

mod buffers;
mod file;
mod names;
mod operands;
mod pace;
mod place;
mod progress;
mod underway;
mod walk;

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed, thread, time::Instant};

use anyhow::{Result, bail};
use file::{Copier, FileCopy, files_at_once};
use futures::{StreamExt, TryStreamExt};
use gpuferry_client::{Completion, Device, FileRef};
use indicatif::HumanBytes;
use names::Names;
use progress::{Counts, Progress};
use serde_json::json;
use tokio::sync::mpsc;
use walk::Walker;

use crate::{connect::Daemon, observe, print};

/// The walk may be this many files ahead of the copying. Until it has ended, the time left is too low.
const MAX_FILES_AHEAD: usize = 1 << 17;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Arguments {
    #[command(flatten)]
    operands: operands::Operands,
    #[command(flatten)]
    rules: walk::Rules,
    #[command(flatten)]
    options: file::Options,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    let (client, started) = (&daemon.connect()?, Instant::now());
    let Arguments { operands, rules, options, .. } = arguments;
    let [first, destination] = [&operands.sources[0], &operands.destination].map(|it| FileRef::from(&**it));
    // A bad source is reported later, with the others still copied.
    let device = options
        .via
        .device(client, &[&first, &destination])
        .or_else(|_| options.via.device(client, &[&destination]))?;
    let (progress, mut names, mut made) =
        (&Progress::new(1 + u64::from(options.verify))?, Names::default(), HashMap::new());
    let copier = Copier::new(client.as_async(), options, device, progress)?;

    let copy_round = |round: operands::Round, names: &mut Names, made: &mut _| {
        let (files, found) = mpsc::channel(MAX_FILES_AHEAD);
        let (underway, ancestors) = Default::default();
        let mut walker = Walker { client, rules, progress, names, files, underway, ancestors, made };
        let walk = move || round.into_iter().for_each(|(source, target)| walker.copy(source, target));
        thread::scope(|scope| {
            // Each level of a tree takes some of the stack.
            thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, walk)?;
            observe::run(copy_files(&copier, found, progress))
        })
    };
    let rounds = operands.rounds(client, &mut names, progress);
    let result =
        rounds.and_then(|all| all.into_iter().try_for_each(|it| copy_round(it, &mut names, &mut made)));
    progress.hide();
    names.finish(progress);
    result?;
    match progress.counts.failures.load(Relaxed) {
        0 => report(arguments, &progress.counts, &copier.total.borrow(), device, started),
        1 => bail!("1 entry was not copied; see above"),
        failures => bail!("{failures} entries were not copied; see above"),
    }
}

/// Goes on after a file has failed, unless every other would fail in the same way.
async fn copy_files(
    copier: &Copier<'_>,
    mut found: mpsc::Receiver<FileCopy>,
    progress: &Progress,
) -> Result<()> {
    let ends_the_copy =
        |error: &gpuferry_client::Error| matches!(error.errno(), libc::ECANCELED | libc::ECONNRESET);
    let copy = async |file| match copier.copy(&file).await {
        Err(error) if error.downcast_ref().is_some_and(ends_the_copy) => Err(error),
        result => Ok(_ = progress.report(result)),
    };
    let files = futures::stream::poll_fn(|context| found.poll_recv(context));
    files.map(Ok).try_for_each_concurrent(files_at_once(), copy).await
}

fn report(
    arguments: &Arguments,
    counts: &Counts,
    total: &Completion,
    device: Device,
    started: Instant,
) -> Result<()> {
    let (files, skipped) = (counts.files[1].load(Relaxed), counts.skipped.load(Relaxed));
    let seconds = started.elapsed().as_secs_f64();
    if arguments.json {
        return print::result(json!({
            "bytes": total.bytes,
            "bytes_from_cache": total.bytes_from_cache,
            "files": files,
            "skipped": skipped,
            "seconds": seconds,
            "device": device.to_string(),
            "route": total.route.name(),
            "copied_by": total.copied_by.map(|it| it.name()),
            "engine": total.engine.name(),
            "reason": total.reason,
            "verified": arguments.options.verify,
        }));
    }
    let verb = if arguments.options.verify { "copied and verified" } else { "copied" };
    let (size, rate) = (HumanBytes(total.bytes), HumanBytes((total.bytes as f64 / seconds) as u64));
    let route = print::describe_route(total.route.name(), total.engine.name(), &total.reason);
    print::result(format_args!(
        "{verb} {}, {size} in {seconds:.2} s ({rate}/s){}{}",
        print::count(files, "file"),
        print::only_if(skipped > 0, format_args!("; {skipped} were there already")),
        print::only_if(files > 0, format_args!("\n{route}"))
    ))
}
