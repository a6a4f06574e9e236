//! The terminal, and the files that a command writes. A server's words stay text in each.

mod plot;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use minijinja::value::Serde;
use serde::Serialize;

pub(crate) use plot::{Line, Plot};

/// Standard output, with control characters made harmless.
pub(crate) struct Terminal<'a>(pub(crate) &'a mut dyn Write);

impl Terminal<'_> {
    /// A closed pipe must not lose the files and the exit code that are still to come.
    pub(crate) fn say(&mut self, line: impl AsRef<str>) {
        let _ = writeln!(self.0, "{}", plain(line.as_ref()).trim_end());
    }

    pub(crate) fn table(&mut self, rows: &[Vec<String>]) {
        let width = |column: usize| {
            rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
        };
        let widths = Vec::from_iter((0..).map_while(width));
        for row in rows {
            self.say(
                row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>(),
            );
        }
    }
}

/// With control characters spelled out: they would drive a terminal, and XML cannot hold them.
pub(crate) fn plain(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// A variant's name, as the JSON has it.
pub(crate) fn word(variant: impl Serialize) -> String {
    crate::wire::text(&serde_json::json!(variant)).to_owned()
}

/// It shows on standard error, and only on a terminal.
pub(crate) fn progress(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}").expect("the style is valid");
    ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// The flags that name the JSON and HTML files to write.
#[derive(clap::Args)]
pub(crate) struct Files {
    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write them as one HTML page that needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Files {
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        self.json.iter().chain(&self.html).try_for_each(|path| writable(path))
    }

    pub(crate) fn write(
        &self,
        json: &impl Serialize,
        template: &str,
        page: &impl Serialize,
    ) -> anyhow::Result<()> {
        if let Some(path) = &self.json {
            write(path, serde_json::to_string_pretty(json)? + "\n")?;
        }
        self.html.iter().try_for_each(|path| render(path, template, page))
    }
}

/// Finds a wrong path before the run, not after it. What the file holds stays until there are results.
pub(crate) fn writable(path: &Path) -> anyhow::Result<()> {
    let is_new = path.symlink_metadata().is_err();
    let opened = std::fs::File::options().append(true).create(true).open(path);
    opened.with_context(|| format!("cannot write {}", path.display()))?;
    if is_new {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

fn write(path: &Path, text: String) -> anyhow::Result<()> {
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// A template's name ends in `.html` or `.xml`, which has every value escaped.
pub(crate) fn render(path: &Path, template: &str, values: &impl Serialize) -> anyhow::Result<()> {
    let mut templates = minijinja::Environment::new();
    templates.add_template("base.html", include_str!("pages/base.html"))?;
    templates.add_template("test.html", include_str!("pages/test.html"))?;
    templates.add_template("diff.html", include_str!("pages/diff.html"))?;
    templates.add_template("bench.html", include_str!("pages/bench.html"))?;
    templates.add_template("junit.xml", include_str!("pages/junit.xml"))?;
    write(path, templates.get_template(template)?.render(Serde(values))? + "\n")
}
