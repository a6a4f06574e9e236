//! Rows on their way to an expert or an adapter, and back.

use std::ops::Range;

use anyhow::Result;

use super::driver::{Handle, Kernel};
use super::transfer::Feed;
use super::{Gpu, Rows, column_blocks};
use crate::RoutedToken;

/// A list of routed tokens in the device's memory.
#[derive(Default)]
pub struct RoutedTokens {
    feed: Feed,
    address: Handle,
}

impl Gpu {
    pub(super) fn send_picks(
        &mut self,
        routed: impl Iterator<Item = RoutedToken>,
        out: &mut RoutedTokens,
    ) -> Result<()> {
        out.feed.words.clear();
        out.feed
            .words
            .extend(routed.flat_map(|routed_token| [routed_token.row, routed_token.weight.to_bits()]));
        self.queue.flush()?;
        [out.address] = out.feed.send(&mut self.queue, [0])?;
        Ok(())
    }

    /// Launches `gather` or `scatter_add`.
    pub(super) fn move_rows(
        &mut self,
        kernel: Kernel,
        x: &Rows,
        routed: &RoutedTokens,
        part: Range<usize>,
        out: &Rows,
    ) {
        assert!(x.width == out.width && 2 * part.end <= routed.feed.words.len());
        let first = routed.address + (part.start * size_of::<RoutedToken>()) as u64;
        let arguments = [x.view(), first, x.width as u64, out.view()];
        self.queue.launch(kernel, [part.len(), column_blocks(x.width)], &arguments);
    }

    pub(super) fn read_now(&mut self, x: &Rows, out: &mut [f32]) -> Result<()> {
        // What follows depends on these values, so a graph of it would hardly be used again.
        self.queue.recurring = false;
        let ticket = self.staging.request(&mut self.queue, x.memory.handle, size_of_val(out))?;
        bytemuck::cast_slice_mut(out).copy_from_slice(self.staging.receive(&self.queue, ticket)?);
        Ok(())
    }
}
