//! Copies between the host and the device that do not make either wait.

use anyhow::{Context, Result};

use super::driver::{Handle, Resource};
use super::queue::{Owned, Queue};

/// Buffers start at this size and only ever grow, so steps soon stop allocating.
const MIN_BYTES: usize = 64 << 10;

/// A page-locked buffer on the host, and the event that tells when its last copy has ended.
struct Pinned {
    memory: Owned,
    bytes: usize,
    /// Follows the last copy that used the memory.
    event: Owned,
}

impl Pinned {
    fn new(queue: &Queue, bytes: usize) -> Result<Self> {
        let bytes = bytes.max(MIN_BYTES).next_power_of_two();
        let address =
            queue.driver().pin(bytes).with_context(|| format!("cannot pin {bytes} bytes of memory"))?;
        // SAFETY: it is this large, and nothing else knows of it.
        unsafe { std::ptr::write_bytes(address as *mut u8, 0, bytes) };
        let memory = queue.own(Resource::Pinned, address);
        Ok(Self { memory, bytes, event: queue.own(Resource::Event, queue.driver().event()?) })
    }

    fn contents(&mut self, queue: &Queue) -> Result<&mut [u8]> {
        queue.driver().wait(self.event.handle)?;
        // SAFETY: the memory is initialised, and no copy uses it any more.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.handle as *mut u8, self.bytes) })
    }

    fn copy(&self, queue: &Queue, to: Handle, from: Handle, bytes: usize) -> Result<()> {
        if bytes > 0 {
            // SAFETY: `contents` waits for the event, and the memory is not released before then.
            unsafe { queue.driver().copy(to, from, bytes)? };
        }
        queue.driver().record(self.event.handle)
    }
}

/// Runs of bytes on the device, of one length and evenly spaced. On the host they lie end to end.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    pub(super) start: Handle,
    pub(super) len: usize,
    pub(super) stride: usize,
    pub(super) count: usize,
}

impl Pieces {
    pub(super) fn bytes(self) -> usize {
        self.len * self.count
    }

    /// Each one's address on the device, and in a buffer at `host`.
    fn addresses(self, host: Handle) -> impl Iterator<Item = (Handle, Handle)> {
        (0..self.count)
            .map(move |piece| (self.start + (piece * self.stride) as u64, host + (piece * self.len) as u64))
    }
}

/// Two buffers on the host that take turns, so that one is filled or read while the other is copied.
#[derive(Default)]
pub(super) struct Staging {
    buffers: [Option<Pinned>; 2],
    turn: usize,
}

/// A copy to the host that has been started. It can be read until two more have been.
pub(super) struct Ticket {
    turn: usize,
    bytes: usize,
}

impl Staging {
    fn next(&mut self, queue: &Queue, bytes: usize) -> Result<&mut Pinned> {
        self.turn ^= 1;
        let buffer = &mut self.buffers[self.turn];
        let fitting = buffer.take().filter(|buffer| buffer.bytes >= bytes);
        Ok(buffer.insert(fitting.map_or_else(|| Pinned::new(queue, bytes), Ok)?))
    }

    /// The copy overtakes commands that have not been flushed.
    pub(super) fn send(
        &mut self,
        queue: &Queue,
        to: Handle,
        bytes: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let buffer = self.next(queue, bytes)?;
        fill(&mut buffer.contents(queue)?[..bytes])?;
        buffer.copy(queue, to, buffer.memory.handle, bytes)
    }

    pub(super) fn send_slice(
        &mut self,
        queue: &Queue,
        to: Handle,
        values: &[impl bytemuck::Pod],
    ) -> Result<()> {
        self.send(queue, to, size_of_val(values), |out| {
            out.copy_from_slice(bytemuck::cast_slice(values));
            Ok(())
        })
    }

    /// Sends `bytes` to their pieces, after all commands so far.
    pub(super) fn scatter(&mut self, queue: &mut Queue, bytes: &[u8], to: Pieces) -> Result<()> {
        queue.flush()?;
        let buffer = self.next(queue, to.bytes())?;
        buffer.contents(queue)?[..to.bytes()].copy_from_slice(bytes);
        to.addresses(buffer.memory.handle)
            .try_for_each(|(device, host)| buffer.copy(queue, device, host, to.len))
    }

    /// Waits for all commands so far, and appends the pieces to `out`.
    pub(super) fn gather(&mut self, queue: &mut Queue, from: Pieces, out: &mut Vec<u8>) -> Result<()> {
        queue.flush()?;
        let buffer = self.next(queue, from.bytes())?;
        for (device, host) in from.addresses(buffer.memory.handle) {
            buffer.copy(queue, host, device, from.len)?;
        }
        out.extend_from_slice(&buffer.contents(queue).context("the GPU has failed")?[..from.bytes()]);
        Ok(())
    }

    pub(super) fn request(&mut self, queue: &mut Queue, from: Handle, bytes: usize) -> Result<Ticket> {
        queue.flush()?;
        let buffer = self.next(queue, bytes)?;
        buffer.copy(queue, buffer.memory.handle, from, bytes)?;
        Ok(Ticket { turn: self.turn, bytes })
    }

    pub(super) fn receive(&mut self, queue: &Queue, ticket: Ticket) -> Result<&[u8]> {
        let buffer = self.buffers[ticket.turn].as_mut().context("the copy was not started")?;
        Ok(&buffer.contents(queue).context("the GPU has failed")?[..ticket.bytes])
    }
}

/// Working space on the device.
#[derive(Default)]
pub(super) struct Scratch {
    memory: Option<(Owned, usize)>,
}

impl Scratch {
    /// The same address as before, unless it has to grow.
    pub(super) fn reserve(&mut self, queue: &mut Queue, bytes: usize) -> Result<Handle> {
        let bytes = bytes.max(MIN_BYTES).next_power_of_two();
        let memory = match self.memory.take() {
            Some(memory) if memory.1 >= bytes => memory,
            _ => (queue.allocate(bytes)?, bytes),
        };
        Ok(self.memory.insert(memory).0.handle)
    }
}

/// What varies from step to step, at an address that does not, so that a graph can read it.
#[derive(Default)]
pub(super) struct Feed {
    pub(super) words: Vec<u32>,
    staging: Staging,
    scratch: Scratch,
}

impl Feed {
    /// Sends `words`, and returns where on the device those at `offsets` will be. Commands that
    /// read the previous words must have been flushed.
    pub(super) fn send<const N: usize>(
        &mut self,
        queue: &mut Queue,
        offsets: [usize; N],
    ) -> Result<[Handle; N]> {
        let address = self.scratch.reserve(queue, size_of_val(&self.words[..]))?;
        self.staging.send_slice(queue, address, &self.words)?;
        Ok(offsets.map(|offset| address + (offset * size_of::<u32>()) as u64))
    }
}
