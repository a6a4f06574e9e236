//! Which checks run, and which may fail.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use globset::{GlobBuilder, GlobMatcher};

use crate::checks::{self, Check, Level};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_PATTERN_BYTES: usize = 200;

/// The flags that choose which checks run.
#[derive(clap::Args)]
pub(super) struct Selection {
    /// Run only these checks or groups; `*` matches anything
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    only: Vec<String>,
    /// Leave out these checks or groups
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',')]
    skip: Vec<String>,
    /// Run only the checks of this level
    #[arg(long, ignore_case = true)]
    level: Option<Level>,
}

impl Selection {
    pub(super) fn checks(&self) -> anyhow::Result<Vec<(String, &'static Check)>> {
        let parse =
            |texts: &[String]| texts.iter().map(|text| pattern(text)).collect::<Result<_, _>>().map(Patterns);
        let only = parse(&self.only)?;
        let skip = parse(&self.skip)?;
        let chosen = Vec::from_iter(checks::all().filter(|(id, check)| {
            let wanted = (self.only.is_empty() || only.matches(id)) && !skip.matches(id);
            wanted && self.level.is_none_or(|level| level == check.level)
        }));
        ensure!(!chosen.is_empty(), "the filters leave no check to run");
        Ok(chosen)
    }
}

/// Globs over the names of checks.
#[derive(Default)]
pub(super) struct Patterns(Vec<GlobMatcher>);

impl Patterns {
    pub(super) fn load(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut text = String::new();
            std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
            ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
            let text = text.replace("\r\n", "\n").replace('\r', "\n");
            let lines = text
                .trim_start_matches('\u{feff}')
                .lines()
                .map(|line| line.split('#').next().unwrap_or(line));
            let lines = lines.zip(1..).filter(|(line, _)| !line.trim().is_empty());
            lines.map(|(line, number)| pattern(line).with_context(|| format!("line {number}"))).collect()
        };
        read().map(Self).with_context(|| path.display().to_string())
    }

    pub(super) fn matches(&self, id: &str) -> bool {
        self.0.iter().any(|pattern| fits(pattern, id))
    }
}

pub(super) fn group(id: &str) -> &str {
    id.split('.').next().unwrap_or(id)
}

fn fits(pattern: &GlobMatcher, id: &str) -> bool {
    pattern.is_match(id) || pattern.is_match(group(id))
}

/// A pattern that matches nothing is a typing error, which must not pass for a clean run.
fn pattern(text: &str) -> anyhow::Result<GlobMatcher> {
    let text = text.trim();
    ensure!(text.len() <= MAX_PATTERN_BYTES, "a pattern is over {MAX_PATTERN_BYTES} bytes");
    let pattern = GlobBuilder::new(text).case_insensitive(true).build()?.compile_matcher();
    ensure!(
        checks::all().any(|(id, _)| fits(&pattern, &id)),
        "`{text}` matches no check; `test --list` names them"
    );
    Ok(pattern)
}
