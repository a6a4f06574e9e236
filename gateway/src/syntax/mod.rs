//! How the config's values and errors are read. Both the config and the drivers' settings build on it.

mod errors;
mod values;

pub use self::errors::{ConfigError, read_or_list, suggestion};
pub use self::values::{Address, Text, defaults, parsed};
