//! `gpuferry top`.

mod jobs;
mod keys;
mod model;
mod view;

use std::{
    io::{IsTerminal, stdin, stdout},
    pin::pin,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::StreamExt;
use gpuferry_client::proto;
use keys::{Keys, Request};
use model::{Model, Poll};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event},
};
use tokio::sync::mpsc;

use crate::connect::Daemon;
use crate::observe::{self, Source};
use crate::{steering, usage::duration};

#[derive(clap::Args)]
pub struct Arguments {
    /// The time between updates. Each figure covers one interval
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    interval: Duration,
}

pub fn run(arguments: &Arguments, daemon: &Daemon) -> Result<()> {
    ensure!(
        stdin().is_terminal() && stdout().is_terminal(),
        "top needs a terminal; for scripts, use `status` and `watch`"
    );
    observe::run(async {
        let sources = Source::all(daemon).await?;
        let mut terminal = ratatui::try_init()?;
        let result = show(&mut terminal, &sources, arguments.interval).await;
        let _ = ratatui::try_restore();
        result
    })
}

async fn show(terminal: &mut DefaultTerminal, sources: &[Source], interval: Duration) -> Result<()> {
    let (sender, mut input) = mpsc::channel(16);
    thread::Builder::new()
        .spawn(move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {})?;
    let mut interrupted = pin!(crate::signals::interruption()?);
    let mut batches = observe::follow_all(sources, &proto::WatchRequest::default()).await?;
    let mut model = Model::new(gpuferry_gpu::nvml::uuids().unwrap_or_default());
    let mut ticks = tokio::time::interval(interval);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (mut screen, mut keys) = (model::Screen::default(), Keys::default());
    loop {
        tokio::select! {
            biased;
            () = &mut interrupted => return Ok(()),
            event = input.recv() => match event {
                Some(Event::Key(key)) => match keys.press(key, &screen) {
                    Some(Request::Quit) => return Ok(()),
                    Some(Request::Steer { id, job, action }) => {
                        let outcome = steering::steer(sources, &id, action).await;
                        keys.message = Some(outcome.map_or_else(|error| error.to_string(), |it| format!("The job {it}: {job}")));
                    }
                    None => {}
                },
                Some(_) => {}
                None => return Ok(()),
            },
            _ = ticks.tick() => {
                screen = model.advance(futures::future::join_all(sources.iter().map(poll)).await, Instant::now());
            }
            Some((_, batch)) = batches.next() => {
                batch.iter().for_each(|event| model.count(event));
                continue;
            }
        }
        keys.sort(&mut screen);
        terminal.draw(|frame| view::draw(frame, &screen, &keys))?;
    }
}

async fn poll(source: &Source) -> Poll {
    let mut jobs = Vec::new();
    let answers = source.query(async |client| {
        // The jobs of a daemon that is too old to list them are shown from their transfers alone.
        jobs = client.jobs(Duration::ZERO).await.unwrap_or_default();
        Ok((client.stats().await?, client.in_flight().await?))
    });
    Poll { daemon: source.name.to_string(), answers: answers.await, jobs }
}
