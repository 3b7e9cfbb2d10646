//! Values kept with a stream.

use std::any::Any;

use super::{Hold, Slot};
use crate::engine::Engine;
use crate::retire::Thing;
use crate::shared::Ref;
use crate::sync::Arc;
use crate::{BoxError, Error, Result, Stream};

/// Its holders, a stream and the graphs that used it, let go only once the device is done.
pub(crate) struct Local {
    value: Arc<dyn Any + Send + Sync>,
    /// Set for another library's handle, whose destructor may synchronise the device.
    disruptive: Option<Ref<Engine>>,
}

impl Drop for Local {
    fn drop(&mut self) {
        if let Some(engine) = &self.disruptive {
            let value = std::mem::replace(&mut self.value, Arc::new(()));
            engine.retire([], Thing::Disruptive(Box::new(move |_| drop(value))));
        }
    }
}

impl Hold<Slot> {
    pub(crate) fn local<T: Send + Sync + 'static>(
        &self,
        disruptive: bool,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<(Arc<T>, Arc<Local>)> {
        let find = |locals: &[Arc<Local>]| {
            let local = locals.iter().find(|local| local.value.is::<T>())?;
            Some((local.value.clone().downcast().ok()?, local.clone()))
        };
        if let Some(found) = find(&self.tenant.lock().locals) {
            return Ok(found);
        }
        let relaxed = self.engine().relax();
        let value = Arc::new(init().map_err(Error::other)?);
        drop(relaxed);
        let disruptive = disruptive.then(|| self.engine().clone());
        let local = Arc::new(Local { value: value.clone(), disruptive });
        let mut tenant = self.tenant.lock();
        // Another thread may have built one meanwhile.
        let found = find(&tenant.locals).unwrap_or_else(|| {
            tenant.locals.push(local.clone());
            (value.clone(), local.clone())
        });
        drop(tenant);
        drop(value);
        Ok(found)
    }
}

impl Stream {
    /// The stream's value of type `T`, such as a workspace, which `init` builds on first use.
    ///
    /// It is released after the stream's last holder lets go and its work is done, and never passes
    /// to the next holder. It must not hold the stream, or neither is ever released. For a handle of
    /// another library, use [`DeviceContext::local`](crate::DeviceContext::local).
    pub fn local<T: Send + Sync + 'static>(
        &self,
        init: impl FnOnce() -> Result<T, BoxError>,
    ) -> Result<Arc<T>> {
        self.slot.admit("local")?;
        Ok(self.slot.local(false, init)?.0)
    }
}
