//! A thread with one stream, which runs a GPU's copies in one direction.

use std::{collections::VecDeque, sync::Arc, thread};

use gpuferry_gpu::{Context, CopyKind, Event, Stream};
use gpuferry_proto::Error;

use crate::{
    Result,
    drive::{Mailbox, Message},
    gpu_error,
    handoff::Handoff,
    scheduler::MOST_IN_FLIGHT,
};

/// The copies of one chunk, each as (destination, source, length).
pub struct CopyOrder {
    pub kind: CopyKind,
    pub copies: Vec<(u64, u64, u64)>,
    pub tag: usize,
    pub mailbox: Mailbox,
}

impl CopyOrder {
    fn answer(self, result: gpuferry_gpu::Result<()>) {
        self.mailbox.post(Message::Copied {
            tag: self.tag,
            result: result.map_err(gpu_error),
            copies: self.copies,
        });
    }
}

pub struct Copier {
    /// `None` ends the thread.
    orders: Arc<Handoff<Option<CopyOrder>>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Copier {
    pub fn start(context: &Context) -> Result<Self> {
        let stream = Stream::new(context).map_err(gpu_error)?;
        // Room for all that sixteen drives can have in flight.
        let orders = Arc::new(Handoff::new(16 * MOST_IN_FLIGHT));
        let (context, inbox) = (context.clone(), orders.clone());
        let thread =
            thread::Builder::new().name("ferry-copy".into()).spawn(move || run(&context, &stream, &inbox));
        Ok(Self {
            orders,
            thread: Some(thread.map_err(|error| Error::os("cannot start a copy thread", error))?),
        })
    }

    /// # Safety
    /// The memory of every copy stays valid and otherwise untouched until `Copied` arrives.
    pub unsafe fn order(&self, order: CopyOrder) {
        self.orders.give(Some(order));
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.orders.give(None);
        self.thread.take().map(thread::JoinHandle::join);
    }
}

/// Queues every order that has arrived, then waits for the oldest, so the stream stays fed.
fn run(context: &Context, stream: &Stream, inbox: &Handoff<Option<CopyOrder>>) {
    let mut queued: VecDeque<(CopyOrder, Event)> = VecDeque::new();
    let mut spare_events = Vec::new();
    loop {
        let next = if queued.is_empty() { inbox.take(None) } else { inbox.try_take() };
        if let Some(order) = next.flatten() {
            let mut queue = || {
                let event = spare_events.pop().map_or_else(|| Event::new(context), Ok)?;
                // SAFETY: the caller of `order` keeps the memory until the answer, which follows a wait.
                unsafe { stream.copy(order.kind, order.copies.iter().copied()) }?;
                stream.record(&event).map(|()| event)
            };
            match queue() {
                Ok(event) => queued.push_back((order, event)),
                Err(error) => fail(stream, order, error),
            }
        } else if let Some((order, event)) = queued.pop_front() {
            match event.synchronize() {
                Ok(()) => order.answer(Ok(())),
                Err(error) => fail(stream, order, error),
            }
            spare_events.push(event);
        } else {
            return;
        }
    }
}

/// Some of the order's copies may be queued, and must not land after the answer.
fn fail(stream: &Stream, order: CopyOrder, error: gpuferry_gpu::Error) {
    let _ = stream.synchronize();
    order.answer(Err(error));
}
