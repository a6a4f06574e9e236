//! A fault for each check: one that a real server might have, and that this check is there to find.

mod endings;
mod features;
mod prompts;
mod refusals;
mod replies;
mod sampling;

use super::hop::Fault;

const CONTENT: &str = "/choices/0/message/content";
const DELTA: &str = "/choices/0/delta/content";
const TEXT: &str = "/choices/0/text";
const FINISH: &str = "/choices/0/finish_reason";
const ENTRIES: &str = "/choices/0/logprobs/content";

type Faults = &'static [(&'static str, Fault)];

pub fn all() -> Vec<(&'static str, Fault)> {
    [replies::FAULTS, endings::FAULTS, sampling::FAULTS, prompts::FAULTS, features::FAULTS, refusals::FAULTS]
        .concat()
}
