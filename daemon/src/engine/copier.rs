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

/// Orders that are waiting go to the driver together, until they add up to this many bytes.
const BATCH_BYTES: u64 = 4 << 20;

/// So many batches keep the stream busy. Further orders wait, and so form larger batches.
const BATCHES_QUEUED: usize = 3;

/// The copies of one chunk, each as (destination, source, length).
pub struct CopyOrder {
    pub kind: CopyKind,
    pub copies: Vec<(u64, u64, u64)>,
    pub tag: usize,
    pub mailbox: Mailbox,
}

impl CopyOrder {
    fn bytes(&self) -> u64 {
        self.copies.iter().map(|&(_, _, len)| len).sum()
    }

    fn answer(self, result: Result<()>) {
        self.mailbox.post(Message::Copied { tag: self.tag, result, copies: self.copies });
    }
}

pub struct Copier {
    /// `None` ends the thread.
    orders: Arc<Handoff<Option<CopyOrder>>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Copier {
    pub fn start(context: &Context) -> Result<Self> {
        let _entered = context.enter().map_err(gpu_error)?;
        let stream = Stream::new(context).map_err(gpu_error)?;
        let events = (0..BATCHES_QUEUED).map(|_| Event::new(context).map_err(gpu_error));
        let spare_events = events.collect::<Result<_>>()?;
        // Room for all that sixteen drives can have in flight.
        let orders = Arc::new(Handoff::new(16 * MOST_IN_FLIGHT));
        let (context, inbox) = (context.clone(), orders.clone());
        let run = move || {
            // Entering once saves four driver calls for each operation, which otherwise enters by itself.
            let _entered = context.enter();
            Queue { stream, spare_events, orders: VecDeque::new(), batches: VecDeque::new(), queued: 0 }
                .run(&inbox)
        };
        let thread = thread::Builder::new().name("ferry-copy".into()).spawn(run);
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

/// The copy thread's state.
struct Queue {
    stream: Stream,
    spare_events: Vec<Event>,
    /// The orders that have not been answered, oldest first.
    orders: VecDeque<CopyOrder>,
    /// For each batch on the stream, its number of orders and the event that marks its end.
    batches: VecDeque<(usize, Event)>,
    /// How many of the first orders are in those batches.
    queued: usize,
}

impl Queue {
    /// Queues what has arrived, and then waits for the oldest batch, so that the stream stays busy.
    fn run(mut self, inbox: &Handoff<Option<CopyOrder>>) {
        loop {
            if self.orders.is_empty() {
                let Some(Some(order)) = inbox.take(None) else { return };
                self.orders.push_back(order);
            }
            self.orders.extend(std::iter::from_fn(|| inbox.try_take().flatten()));
            match self.spare_events.pop_if(|_| self.queued < self.orders.len()) {
                Some(event) => self.queue_batch(event),
                None => self.finish_oldest_batch(),
            }
        }
    }

    fn queue_batch(&mut self, event: Event) {
        let (kind, mut bytes) = (self.orders[self.queued].kind, 0);
        let joins = |order: &&CopyOrder| {
            let has_room = bytes < BATCH_BYTES;
            bytes += order.bytes();
            has_room && order.kind == kind
        };
        let batch = self.queued..self.queued + self.orders.range(self.queued..).take_while(joins).count();
        let copies = self.orders.range(batch.clone()).flat_map(|order| order.copies.iter().copied());
        // SAFETY: the caller of `order` keeps the memory until the answer, which follows a wait.
        match unsafe { self.stream.copy(kind, copies) }.and_then(|()| self.stream.record(&event)) {
            Ok(()) => {
                self.queued = batch.end;
                self.batches.push_back((batch.len(), event));
            }
            Err(error) => self.answer(batch, event, Err(error)),
        }
    }

    fn finish_oldest_batch(&mut self) {
        if let Some((count, event)) = self.batches.pop_front() {
            let result = event.synchronize();
            self.queued -= count;
            self.answer(0..count, event, result);
        }
    }

    fn answer(&mut self, batch: std::ops::Range<usize>, event: Event, result: gpuferry_gpu::Result<()>) {
        // After a failure some copies may still be queued, and they must not land after the answer.
        let result = result.inspect_err(|_| drop(self.stream.synchronize())).map_err(gpu_error);
        self.orders.drain(batch).for_each(|order| order.answer(result.clone()));
        self.spare_events.push(event);
    }
}
