//! What a host twin is given.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::{SimulatedBody, SimulatedMemory};
use crate::memory::{Backing, Use};
use crate::thread;

pub(super) type Twin = dyn Fn(&mut TwinContext<'_>) + Send + Sync;

/// A declaration that keeps nothing alive, so that a graph can reuse a temporary's memory.
struct Declared {
    addresses: Range<u64>,
    write: bool,
    foreign: bool,
}

/// The memory of a host twin. See [`Work::twin`](crate::Work::twin).
///
/// Memory is named by its place among the work's `reads` and `writes`, counted together from 0.
/// Values are copied in and out, so declarations may overlap.
///
/// # Panics
///
/// Each method panics, which is a device fault, if the declaration does not exist, does not allow
/// the access, is not a whole number of `T`s, or is a [foreign region](crate::Region::foreign).
pub struct TwinContext<'a> {
    memory: &'a mut dyn SimulatedMemory,
    declared: &'a [Declared],
}

pub(super) fn body(twin: Box<Twin>, uses: &[Use]) -> Arc<SimulatedBody> {
    let declare = |used: &Use| Declared {
        addresses: used.region.addresses.clone(),
        write: used.write,
        foreign: matches!(used.region.backing, Backing::Foreign { .. }),
    };
    let declared: Vec<Declared> = uses.iter().map(declare).collect();
    let twin = Contained(Some(twin));
    Arc::new(move |memory| {
        let run = || twin.call(&mut TwinContext { memory, declared: &declared });
        thread::as_callback(run).map_err(|panic| format!("its twin panicked: {panic}"))
    })
}

/// The simulator drops a twin in the middle of its own work, so the drop is a callback too.
struct Contained(Option<Box<Twin>>);

impl Contained {
    fn call(&self, context: &mut TwinContext<'_>) {
        if let Some(twin) = &self.0 {
            twin(context);
        }
    }
}

impl Drop for Contained {
    fn drop(&mut self) {
        if let Err(panic) = thread::as_callback(|| drop(self.0.take())) {
            tracing::error!(panic, "a twin panicked when it was dropped");
        }
    }
}

impl TwinContext<'_> {
    #[track_caller]
    fn locate<T>(&self, index: usize, write: bool) -> (u64, usize) {
        let count = self.declared.len();
        let Some(Declared { addresses, write: writable, foreign }) = self.declared.get(index)
        else {
            panic!("there is no declaration {index}: the work has {count}");
        };
        let bytes = (addresses.end - addresses.start) as usize;
        assert!(!foreign || bytes == 0, "declaration {index} is foreign; adopt it as a buffer");
        assert!(*writable || !write, "declaration {index} is a read, and cannot be written");
        let size = size_of::<T>();
        assert!(
            bytes.is_multiple_of(size),
            "declaration {index} has {bytes} bytes, and values {size}"
        );
        (addresses.start, bytes.checked_div(size).unwrap_or(0))
    }

    /// How many `T`s declaration `index` holds.
    #[track_caller]
    pub fn len<T: Pod>(&self, index: usize) -> usize {
        self.locate::<T>(index, false).1
    }

    /// The values in declaration `index`.
    #[track_caller]
    pub fn read<T: Pod>(&mut self, index: usize) -> Vec<T> {
        let (address, len) = self.locate::<T>(index, false);
        let mut values = vec![T::zeroed(); len];
        if len > 0
            && let Err(error) = self.memory.read(address, bytemuck::cast_slice_mut(&mut values))
        {
            panic!("{error}");
        }
        values
    }

    /// Replaces the values in declaration `index`, of which there must be as many.
    #[track_caller]
    pub fn write<T: Pod>(&mut self, index: usize, values: &[T]) {
        let (address, len) = self.locate::<T>(index, true);
        assert!(
            values.len() == len,
            "declaration {index} holds {len} values, not {}",
            values.len()
        );
        if len > 0
            && let Err(error) = self.memory.write(address, bytemuck::cast_slice(values))
        {
            panic!("{error}");
        }
    }

    /// Changes the values in declaration `index` in place.
    #[track_caller]
    pub fn update<T: Pod>(&mut self, index: usize, change: impl FnOnce(&mut [T])) {
        let mut values = self.read(index);
        change(&mut values);
        self.write(index, &values);
    }
}

opaque_debug!(TwinContext<'_>);
