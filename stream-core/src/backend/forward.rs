//! What the bindings share: how a trait method is forwarded to a backend crate's driver.

use crate::Result;

/// Turns a backend crate's result into the core's.
pub(super) trait During<T> {
    /// Translates a failure of `operation`.
    fn during(self, operation: &'static str) -> Result<T>;
}

/// Implements unsafe trait methods that each make one call on the driver, `self.0`.
///
/// ```text
/// fn method(parameters) -> Output = driver_method(arguments) => convert_output;
/// ```
///
/// The method returns `Result<Output>`, or `Result<()>` if the row names no output. The conversion
/// is optional. A row is sound only if the driver's method requires no more of its caller than the
/// trait's method does.
macro_rules! forward {
    ($(
        $(#[$attribute:meta])*
        fn $name:ident($($parameter:tt: $type:ty),* $(,)?) $(-> $output:ty)?
            = $method:ident($($argument:expr),*) $(=> $convert:expr)?;
    )*) => {$(
        $(#[$attribute])*
        #[allow(unused_unsafe, reason = "most of the mock's methods are safe")]
        #[allow(unused_parens, reason = "with no output, the parentheses are the unit type")]
        unsafe fn $name(&self, $($parameter: $type),*) -> Result<($($output)?)> {
            // SAFETY: the caller meets the trait method's conditions, which cover the driver's.
            let result = unsafe { self.0.$method($($argument),*) };
            result$(.map($convert))?.during(stringify!($name))
        }
    )*};
}

pub(super) use forward;
