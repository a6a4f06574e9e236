//! Work on its way to the device, and the lifetime of what it uses.
//!
//! Operations are collected as plain data until something needs their results. A list of commands that
//! comes a second time becomes a graph, and is from then on one call. The list is the graph's key, so
//! a graph can never be out of date.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::Variant;
use super::driver::{Driver, Handle, Kernel, Launch, Library, MAX_ARGUMENTS, Product, Resource};

/// A shorter list is launched as it is.
const MIN_GRAPH_COMMANDS: usize = 8;
const MAX_GRAPHS: usize = 256;

/// One piece of work for the device.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Command {
    Launch(Launch),
    Multiply(Product),
}

impl Command {
    fn label(&self) -> String {
        match self {
            Self::Multiply(Product { shape, .. }) => format!("library {}x{}", shape.outputs, shape.inputs),
            Self::Launch(Launch { kernel: Kernel { name, .. }, arguments, .. })
                if name.starts_with("stream") || name.starts_with("matvec") =>
            {
                format!("{name} {}x{}", arguments[5], arguments[4])
            }
            Self::Launch(launch) => launch.kernel.name.to_owned(),
        }
    }
}

/// The driver, and the resources that have been dropped and are still to be released.
struct Shared {
    driver: Box<dyn Driver>,
    /// Resources without an owner, which commands may still use.
    dropped: Mutex<Vec<(Resource, Handle)>>,
}

impl Shared {
    fn release_dropped(&self) {
        let dropped = std::mem::take(&mut *self.dropped.lock().unwrap_or_else(PoisonError::into_inner));
        if !dropped.is_empty() {
            // If this fails, the device has stopped for good.
            let _ = self.driver.synchronize();
        }
        for (resource, handle) in dropped {
            // SAFETY: its owner is gone, and the device is idle.
            unsafe { self.driver.release(resource, handle) };
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.release_dropped();
    }
}

/// A resource on the device. Dropping it hands it to the queue to release.
pub(super) struct Owned {
    shared: Arc<Shared>,
    resource: Resource,
    pub(super) handle: Handle,
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.shared.dropped.lock().unwrap_or_else(PoisonError::into_inner).push((self.resource, self.handle));
    }
}

/// Collects a step's commands and submits them, as a captured graph where it can.
pub(super) struct Queue {
    shared: Arc<Shared>,
    commands: Vec<Command>,
    /// What has been flushed since the step began.
    last_step: Vec<Command>,
    /// `None` for a list that has come once.
    graphs: HashMap<Vec<Command>, Option<Owned>>,
    /// The first failure. Nothing is submitted after it.
    fault: Option<String>,
    /// Why a graph could not be made. No other is tried after it.
    pub(super) capture_failure: Option<String>,
    /// These two hold in every variant.
    pub(super) allows_graphs: bool,
    pub(super) allows_early_start: bool,
    /// Whether steps like this one are likely to come again.
    pub(super) recurring: bool,
    pub(super) variant: Variant,
}

impl Queue {
    pub(super) fn new(driver: Box<dyn Driver>) -> Self {
        Self {
            shared: Arc::new(Shared { driver, dropped: Mutex::default() }),
            commands: Vec::new(),
            last_step: Vec::new(),
            graphs: HashMap::new(),
            fault: None,
            capture_failure: None,
            allows_graphs: true,
            allows_early_start: true,
            recurring: false,
            variant: Variant::Default,
        }
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.shared.driver
    }

    pub(super) fn own(&self, resource: Resource, handle: Handle) -> Owned {
        Owned { shared: self.shared.clone(), resource, handle }
    }

    pub(super) fn free_memory(&self) -> Result<u64> {
        if self.commands.is_empty() {
            self.shared.release_dropped();
        }
        self.driver().free_memory()
    }

    pub(super) fn allocate(&mut self, bytes: usize) -> Result<Owned> {
        self.flush()?;
        self.shared.release_dropped();
        let address = self.driver().allocate(bytes.max(1)).with_context(|| {
            let free = self.driver().free_memory().unwrap_or(0);
            format!("cannot allocate {} MiB of GPU memory, with {} MiB free", bytes >> 20, free >> 20)
        })?;
        Ok(self.own(Resource::Memory, address))
    }

    pub(super) fn begin_step(&mut self, recurring: bool) -> Result<()> {
        let flushed = self.flush();
        self.last_step.clear();
        self.recurring = recurring;
        flushed
    }

    pub(super) fn launch(&mut self, kernel: Kernel, grid: [usize; 2], given: &[u64]) {
        let mut arguments = [0; MAX_ARGUMENTS];
        arguments[..given.len()].copy_from_slice(given);
        if !grid.contains(&0) {
            let grid = grid.map(|blocks| blocks as u32);
            self.commands.push(Command::Launch(Launch { kernel, grid, arguments, count: given.len() }));
        }
    }

    pub(super) fn multiply(&mut self, product: Product) {
        self.commands.push(Command::Multiply(product));
    }

    /// Keeps a failure for whoever next waits for a result.
    pub(super) fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.fault.get_or_insert_with(|| format!("{error:#}"))).ok()
    }

    /// Hands the commands to the device.
    pub(super) fn flush(&mut self) -> Result<()> {
        if self.fault.is_none() {
            let outcome = self.submit_commands();
            self.note(outcome);
        }
        self.last_step.append(&mut self.commands);
        match &self.fault {
            Some(fault) => bail!("the GPU has failed: {fault}"),
            None => Ok(()),
        }
    }

    pub(super) fn synchronize(&mut self) -> Result<()> {
        self.flush()?;
        self.driver().synchronize()
    }

    fn submit_commands(&mut self) -> Result<()> {
        let worthwhile = self.recurring && self.commands.len() >= MIN_GRAPH_COMMANDS;
        if !worthwhile || !self.can_capture(&self.commands) {
            return self.submit(&self.commands);
        }
        let graph = match self.graphs.get(&self.commands) {
            Some(Some(graph)) => return self.driver().replay(graph.handle),
            Some(None) => match self.capture(&self.commands) {
                Ok(graph) => Some(graph),
                Err(error) => {
                    self.give_up_graphs(&error);
                    // A capture runs nothing, so the whole list is still to do.
                    return self.submit(&self.commands);
                }
            },
            None => None,
        };
        match &graph {
            Some(graph) => self.driver().replay(graph.handle)?,
            // The first run also lets the library load its code, which it cannot do in a capture.
            None => self.submit(&self.commands)?,
        }
        if self.graphs.len() >= MAX_GRAPHS {
            self.graphs.clear();
            self.shared.release_dropped();
        }
        self.graphs.insert(self.commands.clone(), graph);
        Ok(())
    }

    fn can_capture(&self, commands: &[Command]) -> bool {
        let launches_only = || commands.iter().all(|command| matches!(command, Command::Launch(_)));
        self.allows_graphs
            && self.variant != Variant::NoGraphs
            && (self.driver().info().library == Library::Anywhere || launches_only())
    }

    fn capture(&self, commands: &[Command]) -> Result<Owned> {
        let graph = self.driver().capture(&|| self.submit(commands)).context("cannot make a graph")?;
        Ok(self.own(Resource::Graph, graph))
    }

    fn give_up_graphs(&mut self, error: &anyhow::Error) {
        tracing::warn!("{error:#}; from now on each kernel is launched on its own, which is slower");
        self.capture_failure = Some(format!("{error:#}"));
        self.allows_graphs = false;
        self.graphs.clear();
        self.shared.release_dropped();
    }

    fn submit(&self, commands: &[Command]) -> Result<()> {
        commands.iter().enumerate().try_for_each(|(index, command)| {
            // The first waits for whatever came before, which may be a copy.
            let early = index > 0 && self.allows_early_start && self.variant != Variant::NoEarlyStart;
            match command {
                Command::Launch(launch) => self.driver().launch(launch, early),
                Command::Multiply(product) => self.driver().multiply(product),
            }
            .with_context(|| format!("cannot run {}", command.label()))
        })
    }

    pub(super) fn set_variant(&mut self, variant: Variant) {
        self.variant = variant;
        self.graphs.clear();
    }

    /// For each kind of command in the last step: its name, its number, and the time of those alone.
    pub(super) fn profile(&mut self) -> Result<Vec<(String, usize, Duration)>> {
        const RUNS: u32 = 5;
        self.synchronize()?;
        let mut kinds: Vec<(String, Vec<Command>)> = Vec::new();
        for command in &self.last_step {
            match kinds.iter_mut().find(|(label, _)| *label == command.label()) {
                Some((_, commands)) => commands.push(*command),
                None => kinds.push((command.label(), vec![*command])),
            }
        }
        let time = |(label, commands): (String, Vec<Command>)| {
            let captured = self.can_capture(&commands).then(|| self.capture(&commands)).transpose();
            let graph = captured.unwrap_or_else(|error| {
                self.give_up_graphs(&error);
                None
            });
            let run = || match &graph {
                Some(graph) => self.driver().replay(graph.handle),
                None => self.submit(&commands),
            };
            run().and_then(|()| self.driver().synchronize())?;
            let start = Instant::now();
            (0..RUNS).try_for_each(|_| run()).and_then(|()| self.driver().synchronize())?;
            Ok((label, commands.len(), start.elapsed() / RUNS))
        };
        kinds.into_iter().map(time).collect()
    }
}
