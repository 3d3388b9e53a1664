//! When queued work starts, when it is due, and when it lands.
//!
//! A step starts once the steps before it are due and its copy engine is free. Its bytes move, or land,
//! as late as CUDA allows: when somebody waits for it, or else long after it was due. Code that forgets
//! to wait therefore sees stale bytes every time, not once in a while.
//!
//! Times are computed from earlier times, not from when a thread woke, so late wake-ups do not add up.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Once, OnceLock},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{clock, settings::SETTINGS};

/// How often the condition of a held queue is checked.
const POLL: Duration = Duration::from_micros(500);

/// Each GPU has one copy engine for each direction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    ToDevice,
    ToHost,
    Within,
}

pub enum Action {
    Copy(Direction, Duration, Box<dyn FnOnce() + Send>),
    /// Waits for points in other queues.
    After(Vec<Mark>),
    /// Waits until a condition is true.
    Hold(Box<dyn Fn() -> bool + Send>),
}

/// A point in a queue: the end of one step.
#[derive(Clone)]
pub struct Mark {
    queue: usize,
    /// How many steps of the queue it covers.
    steps: u64,
    /// Known once the step has started.
    due: Arc<OnceLock<Instant>>,
}

struct Step {
    action: Action,
    /// It cannot start before this time.
    earliest: Instant,
    end: Mark,
}

struct Queue {
    gpu: usize,
    waiting: VecDeque<Step>,
    started: VecDeque<Step>,
    /// When the last step that started is due.
    free_at: Instant,
    last: Option<Mark>,
    landed: u64,
    /// Whether a thread is moving the bytes of the next step, outside the lock.
    landing: bool,
    closed: bool,
}

impl Queue {
    /// When its next step can start, if that is known.
    fn ready_at(&self) -> Option<Instant> {
        let step = self.waiting.front()?;
        let ready = step.earliest.max(self.free_at);
        match &step.action {
            Action::Copy(..) => Some(ready),
            Action::After(marks) => {
                marks.iter().try_fold(ready, |time, mark| Some(time.max(*mark.due.get()?)))
            }
            Action::Hold(_) => None,
        }
    }

    fn is_held(&self) -> bool {
        self.waiting.front().is_some_and(|step| matches!(step.action, Action::Hold(_)))
    }

    /// Replaces a hold whose turn has come, and whose condition is true, with a step that waits for nothing.
    fn release_hold(&mut self, now: Instant) {
        if let Some(step) = self.waiting.front_mut()
            && self.free_at <= now
            && matches!(&step.action, Action::Hold(is_released) if is_released())
        {
            (step.action, step.earliest) = (Action::After(Vec::new()), now);
        }
    }
}

struct Timeline {
    queues: BTreeMap<usize, Queue>,
    /// When each copy engine is next free.
    engines: BTreeMap<(usize, Direction), Instant>,
}

static TIMELINE: Mutex<Timeline> = Mutex::new(Timeline { queues: BTreeMap::new(), engines: BTreeMap::new() });
static STEP_LANDED: Condvar = Condvar::new();
static HOLD_ADDED: Condvar = Condvar::new();

impl Timeline {
    /// Starts the steps that are ready, earliest first. Returns when the next one will be, if that is known.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        loop {
            self.queues.values_mut().for_each(|queue| queue.release_hold(now));
            let candidates = self.queues.values_mut().filter_map(|queue| Some((queue.ready_at()?, queue)));
            let (ready, queue) = candidates.min_by_key(|(ready, _)| *ready)?;
            if ready > now {
                return Some(ready);
            }
            let step = queue.waiting.pop_front()?;
            queue.free_at = ready;
            if let Action::Copy(direction, cost, _) = step.action {
                let engine = self.engines.entry((queue.gpu, direction)).or_insert(ready);
                *engine = ready.max(*engine) + cost;
                queue.free_at = *engine;
            }
            step.end.due.get_or_init(|| queue.free_at);
            queue.started.push_back(step);
        }
    }

    fn has_landed(&self, mark: &Mark) -> bool {
        self.queues.get(&mark.queue).is_none_or(|queue| queue.landed >= mark.steps)
    }

    fn has_holds(&self) -> bool {
        self.queues.values().any(Queue::is_held)
    }
}

/// Lands the steps up to a mark, as far as they have started.
fn land(timeline: &mut MutexGuard<Timeline>, mark: &Mark) {
    while !timeline.has_landed(mark) {
        let queue = &timeline.queues[&mark.queue];
        if queue.landing {
            STEP_LANDED.wait(timeline);
            continue;
        }
        let Some(step) = queue.started.front() else { return };
        if let Action::After(marks) = &step.action
            && let Some(earlier) = marks.iter().find(|earlier| !timeline.has_landed(earlier)).cloned()
        {
            land(timeline, &earlier);
            continue;
        }
        let step = timeline.queues.get_mut(&mark.queue).and_then(|queue| {
            queue.landing = true;
            queue.started.pop_front()
        });
        if let Some(Step { action: Action::Copy(_, _, move_bytes), .. }) = step {
            MutexGuard::unlocked(timeline, move_bytes);
        }
        if let Some(queue) = timeline.queues.get_mut(&mark.queue) {
            (queue.landing, queue.landed) = (false, queue.landed + 1);
        }
        STEP_LANDED.notify_all();
    }
}

impl Mark {
    /// The bytes move while the modelled time passes, so the wait is the longer of the two, not their sum.
    pub fn wait(&self) {
        loop {
            let mut timeline = TIMELINE.lock();
            let next = timeline.advance();
            let due = self.due.get().copied();
            land(&mut timeline, self);
            let poll = Instant::now() + POLL;
            let wake = next.filter(|&next| next < poll || !timeline.has_holds()).unwrap_or(poll);
            drop(timeline);
            match due {
                Some(due) => return clock::wait_until(due),
                None => thread::sleep(wake.saturating_duration_since(Instant::now())),
            }
        }
    }

    /// If the answer is yes, the work has also landed.
    pub fn is_reached(&self) -> bool {
        let mut timeline = TIMELINE.lock();
        timeline.advance();
        let reached = self.due.get().is_some_and(|due| *due <= Instant::now());
        if reached {
            land(&mut timeline, self);
        }
        reached
    }
}

/// Notices released holds, and lands work that nobody has waited for.
fn run_in_background() {
    let mut timeline = TIMELINE.lock();
    loop {
        timeline.advance();
        let is_overdue =
            |mark: &&Mark| mark.due.get().is_some_and(|due| due.elapsed() >= SETTINGS.landing_delay);
        let last_overdue =
            |queue: &Queue| queue.started.iter().map(|step| &step.end).take_while(is_overdue).last().cloned();
        for mark in timeline.queues.values().filter_map(last_overdue).collect::<Vec<_>>() {
            land(&mut timeline, &mark);
        }
        timeline.queues.retain(|_, queue| {
            !queue.closed || queue.last.as_ref().is_some_and(|last| queue.landed < last.steps)
        });
        let mut waiting = timeline.queues.values().flat_map(|queue| &queue.waiting);
        let holds = waiting.any(|step| matches!(step.action, Action::Hold(_)));
        HOLD_ADDED.wait_for(&mut timeline, if holds { POLL } else { POLL.max(SETTINGS.landing_delay / 2) });
    }
}

/// Adds a step to a queue, which is created on first use.
pub fn push(queue: usize, gpu: usize, action: Action) {
    static BACKGROUND: Once = Once::new();
    BACKGROUND.call_once(|| drop(thread::Builder::new().name("cuda-double".into()).spawn(run_in_background)));
    let mut timeline = TIMELINE.lock();
    let now = Instant::now();
    if matches!(action, Action::Hold(_)) {
        HOLD_ADDED.notify_one();
    }
    let found = timeline.queues.entry(queue).or_insert_with(|| Queue {
        gpu,
        waiting: VecDeque::new(),
        started: VecDeque::new(),
        free_at: now,
        last: None,
        landed: 0,
        landing: false,
        closed: false,
    });
    let end =
        Mark { queue, steps: found.last.as_ref().map_or(0, |last| last.steps) + 1, due: Arc::default() };
    found.last = Some(end.clone());
    found.waiting.push_back(Step { action, earliest: now, end });
    timeline.advance();
}

/// The end of a queue's work so far, unless all of it is over.
pub fn end_of(queue: usize) -> Option<Mark> {
    let timeline = TIMELINE.lock();
    let found = timeline.queues.get(&queue)?;
    found.last.clone().filter(|last| !timeline.has_landed(last) || found.free_at > Instant::now())
}

/// The queue is forgotten once its work has landed.
pub fn close(queue: usize) {
    if let Some(queue) = TIMELINE.lock().queues.get_mut(&queue) {
        queue.closed = true;
    }
}

pub fn finish_all(gpu: usize) {
    ends_on(gpu).iter().for_each(Mark::wait);
}

/// The ends of all the work that a GPU has been given.
pub fn ends_on(gpu: usize) -> Vec<Mark> {
    let timeline = TIMELINE.lock();
    timeline.queues.values().filter(|queue| queue.gpu == gpu).filter_map(|queue| queue.last.clone()).collect()
}

/// Drops a GPU's work without landing it, and lets its waiters go.
pub fn destroy_all(gpu: usize) {
    let mut timeline = TIMELINE.lock();
    while timeline.queues.values().any(|queue| queue.gpu == gpu && queue.landing) {
        STEP_LANDED.wait(&mut timeline);
    }
    for queue in timeline.queues.values().filter(|queue| queue.gpu == gpu) {
        queue.waiting.iter().for_each(|step| _ = step.end.due.set(Instant::now()));
    }
    timeline.queues.retain(|_, queue| queue.gpu != gpu);
}
