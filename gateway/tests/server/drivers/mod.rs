//! Every driver, against a stand-in that is as strict as its engine.

mod alike;
mod discovery;
mod faults;
mod grammars;
mod hosted;
mod levels;
mod providers;
