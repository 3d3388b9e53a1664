//! `gpuferry top`.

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
use model::{Model, Poll};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use tokio::sync::mpsc;

use crate::connect::Daemon;
use crate::observe::{self, Source};
use crate::usage::duration;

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
    let mut screen = model::Screen::default();
    loop {
        tokio::select! {
            biased;
            () = &mut interrupted => return Ok(()),
            event = input.recv() => match event {
                Some(Event::Key(key)) if matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) => return Ok(()),
                Some(Event::Key(key)) if (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL) => return Ok(()),
                Some(_) => {}
                None => return Ok(()),
            },
            _ = ticks.tick() => {
                let polls = sources.iter().map(async |source| Poll {
                    daemon: source.name.to_string(),
                    answers: source.query(async |client| Ok((client.stats().await?, client.in_flight().await?))).await,
                });
                screen = model.advance(futures::future::join_all(polls).await, Instant::now());
            }
            Some((_, batch)) = batches.next() => {
                batch.iter().for_each(|event| model.count(event));
                continue;
            }
        }
        terminal.draw(|frame| view::draw(frame, &screen))?;
    }
}
