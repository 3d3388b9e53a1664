//! Keeps the bytes of a PyTorch storage allocated.
//!
//! A reference to a storage does not: `resize_`, `share_memory_` and any operator with `out=` may free its
//! bytes. PyTorch has no call that prevents this, so this module changes two fields of its `StorageImpl`. The
//! Python package first finds and checks them in a storage of its own.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*};

use crate::lease::{Span, contains};

/// The fields of `c10::StorageImpl`, from its `DataPtr` on.
#[repr(C)]
#[derive(Clone, Copy)]
struct Fields {
    data: u64,
    /// PyTorch frees the bytes by calling this function with `context`.
    deleter: usize,
    context: usize,
    device: u64,
    nbytes: u64,
    has_symbolic_size: u8,
    is_resizable: u8,
}

/// Where `Fields` starts in a `StorageImpl`. It is unset if the package did not recognise the layout.
static FIELDS_OFFSET: OnceLock<usize> = OnceLock::new();

#[pyfunction]
pub fn set_storage_fields_offset(offset: usize) {
    FIELDS_OFFSET.get_or_init(|| offset);
}

/// A `torch.UntypedStorage`, which keeps its `StorageImpl` alive.
pub struct Storage {
    pub object: Py<PyAny>,
    /// The address of its `Fields`, if the layout is known.
    fields: Option<usize>,
}

impl Storage {
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let start: usize = object.getattr(intern!(object.py(), "_cdata"))?.extract()?;
        Ok(Self { object: object.clone().unbind(), fields: FIELDS_OFFSET.get().map(|offset| start + offset) })
    }

    pub fn clone_ref(&self, py: Python<'_>) -> Self {
        Self { object: self.object.clone_ref(py), fields: self.fields }
    }

    fn read(&self) -> Option<Fields> {
        // SAFETY: `object` keeps the fields allocated, and every bit pattern is valid for them.
        self.fields.map(|fields| unsafe { (fields as *const Fields).read_volatile() })
    }

    fn set_deleter(&self, deleter: usize) {
        // SAFETY: as in `read`. Callers pass a function that frees the storage's current context.
        self.fields
            .inspect(|&it| unsafe { (&raw mut (*(it as *mut Fields)).deleter).write_volatile(deleter) });
    }

    fn set_resizable(&self, is_resizable: bool) {
        // SAFETY: as in `read`. Callers set the flag only where they had cleared it.
        self.fields.inspect(|&it| unsafe {
            (&raw mut (*(it as *mut Fields)).is_resizable).write_volatile(is_resizable.into());
        });
    }

    /// Whether its bytes include a span at the moment.
    pub fn holds(&self, py: Python<'_>, span: Span) -> PyResult<bool> {
        let ask = |method| self.object.bind(py).call_method0(method)?.extract();
        let own = match self.read() {
            Some(fields) => (fields.data, fields.nbytes),
            None => (ask("data_ptr")?, ask("nbytes")?),
        };
        Ok(contains(own, span))
    }

    /// Whether PyTorch shares this host storage with other processes. It tells by the deleter, so the last
    /// deleter that was not shared saves most calls.
    pub fn is_shared(&self, py: Python<'_>) -> PyResult<bool> {
        static NOT_SHARED: AtomicUsize = AtomicUsize::new(0);
        let deleter = self.read().map(|fields| fields.deleter);
        if deleter.is_some_and(|it| it == deferring_deleter() || it == NOT_SHARED.load(Ordering::Relaxed)) {
            return Ok(false);
        }
        let is_shared = self.object.bind(py).call_method0(intern!(py, "is_shared"))?.is_truthy()?;
        deleter.filter(|_| !is_shared).inspect(|&it| NOT_SHARED.store(it, Ordering::Relaxed));
        Ok(is_shared)
    }
}

/// A context whose deleter has been replaced. Slices of one storage have the same context.
struct Deferral {
    deleter: usize,
    /// How many `KeptBytes` need its bytes.
    users: usize,
    /// How many of PyTorch's pointers to it have the replacement.
    replaced: usize,
    /// How many calls of the deleter are waiting for the last user.
    owed: usize,
}

/// By context. PyTorch takes this lock without the GIL only when it frees bytes that were being kept.
static DEFERRALS: Mutex<BTreeMap<usize, Deferral>> = Mutex::new(BTreeMap::new());

fn deferring_deleter() -> usize {
    #[inline(never)]
    extern "C" fn deleter(context: usize) {
        update(context, |deferral| {
            deferral.replaced = deferral.replaced.saturating_sub(1);
            deferral.owed += 1;
        });
    }
    deleter as *const () as usize
}

/// Changes a deferral, and makes the calls that it owes if it has no user left.
fn update(context: usize, change: impl FnOnce(&mut Deferral)) {
    let mut all = DEFERRALS.lock();
    let Entry::Occupied(mut entry) = all.entry(context) else { return };
    change(entry.get_mut());
    if entry.get().users > 0 {
        return;
    }
    let (deleter, owed) = (entry.get().deleter, std::mem::take(&mut entry.get_mut().owed));
    if entry.get().replaced == 0 {
        entry.remove();
    }
    // A deleter may free other storages.
    drop(all);
    for _ in 0..owed {
        // SAFETY: this is the call that PyTorch would have made, when it gave up the context.
        unsafe { std::mem::transmute::<usize, extern "C" fn(usize)>(deleter)(context) };
    }
}

/// While this lives, a storage's present bytes stay allocated, even if the storage gives them up.
///
/// It replaces the deleter. That does not suit CUDA and shared storages, which PyTorch recognises by their
/// deleters: `record_stream`, for one, would do nothing.
pub struct KeptBytes {
    storage: Storage,
    context: usize,
}

impl KeptBytes {
    /// Returns `None` if the storage does not own its bytes, or the layout is unknown.
    pub fn new(py: Python<'_>, storage: &Storage) -> Option<Self> {
        let Fields { deleter, context, .. } = storage.read().filter(|fields| fields.context != 0)?;
        let mut all = DEFERRALS.lock();
        let deferral = match deleter == deferring_deleter() {
            true => all.get_mut(&context)?,
            false => {
                let deferral =
                    all.entry(context).or_insert(Deferral { deleter, users: 0, replaced: 0, owed: 0 });
                // With another deleter, the same address is a context of another kind.
                (deferral.deleter == deleter).then_some(())?;
                storage.set_deleter(deferring_deleter());
                deferral.replaced += 1;
                deferral
            }
        };
        deferral.users += 1;
        Some(Self { storage: storage.clone_ref(py), context })
    }
}

impl Drop for KeptBytes {
    fn drop(&mut self) {
        update(self.context, |deferral| {
            deferral.users -= 1;
            let is_replaced = |it: Fields| (it.deleter, it.context) == (deferring_deleter(), self.context);
            if deferral.users == 0 && self.storage.read().is_some_and(is_replaced) {
                self.storage.set_deleter(deferral.deleter);
                deferral.replaced -= 1;
            }
        });
    }
}

/// How many `FixedSize` each storage has, by the address of its fields. It is locked only under the GIL.
static FIXED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// While this lives, PyTorch refuses to resize a storage.
pub struct FixedSize {
    storage: Storage,
    key: usize,
}

impl FixedSize {
    /// Returns `None` if the storage could never be resized, or the layout is unknown.
    pub fn new(py: Python<'_>, storage: &Storage) -> Option<Self> {
        let (key, mut all) = (storage.fields?, FIXED.lock());
        if storage.read()?.is_resizable == 0 && !all.contains_key(&key) {
            return None;
        }
        *all.entry(key).or_default() += 1;
        storage.set_resizable(false);
        Some(Self { storage: storage.clone_ref(py), key })
    }
}

impl Drop for FixedSize {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = FIXED.lock().entry(self.key) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
                self.storage.set_resizable(true);
            }
        }
    }
}
