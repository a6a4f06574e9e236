//! LoRA in a step. All rows go through the base matrix together; each adapter's two thin matrices then
//! run on its own rows.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::{Result, ensure};
use roundhouse_kernels::{Batch, Device, RoutedToken};

use super::linear::Part;
use crate::weights::StoredTensor;
use crate::weights::lora::Lora;

/// A GPU's widths are multiples of this.
const RANK_MULTIPLE: usize = 8;

/// What one adapter adds to one matrix's product.
pub(super) struct LoraWeights<D: Device> {
    down: D::Matrix,
    up: D::Matrix,
    /// Inputs, rank and outputs.
    widths: [usize; 3],
}

/// Which rows use which adapter, and the working space of all layers.
pub(super) struct LoraBatch<D: Device> {
    /// Each adapted row's adapter and number: for the whole batch, and then among the wanted rows.
    rows: Vec<(u16, u32)>,
    wanted_from: usize,
    only_wanted: bool,
    routed: D::RoutedTokens,
    /// For each of an update's widths, rows of that size.
    space: [BTreeMap<usize, D::Rows>; 3],
}

impl<D: Device> Default for LoraBatch<D> {
    fn default() -> Self {
        Self {
            rows: Vec::new(),
            wanted_from: 0,
            only_wanted: false,
            routed: D::RoutedTokens::default(),
            space: Default::default(),
        }
    }
}

impl<D: Device> LoraBatch<D> {
    /// One update for all `parts`: their first factors stacked, and their second along a diagonal.
    pub(super) fn load(
        &mut self,
        device: &mut D,
        lora: &mut Lora,
        parts: &[Part],
        inputs: usize,
        tokens: usize,
    ) -> Result<Option<LoraWeights<D>>> {
        let factors = parts.iter().map(|part| lora.take(&part.module, part.stored_outputs, inputs));
        let factors = factors.collect::<Result<Vec<_>>>()?;
        let rank =
            factors.iter().flatten().map(|part| part.rank).sum::<usize>().next_multiple_of(RANK_MULTIPLE);
        if rank == 0 {
            return Ok(None);
        }
        let mut down = Vec::new();
        let mut up = Vec::new();
        for (part, factors) in parts.iter().zip(factors) {
            let first_row = up.len();
            let first_column = down.len() / inputs;
            up.resize(first_row + part.outputs * rank, 0.0);
            let Some(factors) = factors else { continue };
            down.extend(factors.a);
            for (output, row) in up[first_row..].chunks_mut(rank).enumerate() {
                let values = &factors.b[part.stored_index(output) * factors.rank..][..factors.rank];
                row[first_column..][..factors.rank].copy_from_slice(values);
            }
        }
        down.resize(rank * inputs, 0.0);

        let widths = [inputs, rank, up.len() / rank];
        ensure!(
            widths[2].is_multiple_of(D::ALIGNMENT),
            "this device cannot adapt `{}`, for its size",
            parts[0].module
        );
        for (space, width) in self.space.iter_mut().zip(widths) {
            if let Entry::Vacant(entry) = space.entry(width) {
                entry.insert(device.narrow_rows(tokens, width)?);
            }
        }
        let down = device.matrix(&[&StoredTensor::of_values(&down, inputs)])?;
        Ok(Some(LoraWeights { down, up: device.matrix(&[&StoredTensor::of_values(&up, rank)])?, widths }))
    }

    pub(super) fn begin(&mut self, device: &mut D, batch: &Batch) {
        self.rows.clear();
        for span in &batch.spans {
            self.rows.extend(
                span.adapter
                    .into_iter()
                    .flat_map(|adapter| span.rows.clone().map(move |row| (adapter, row as u32))),
            );
        }
        self.wanted_from = self.rows.len();
        self.only_wanted = false;
        if self.rows.is_empty() {
            return;
        }
        for (place, wanted) in (0..).zip(&batch.logits_indices) {
            if let Ok(found) = self.rows[..self.wanted_from].binary_search_by_key(wanted, |(_, row)| *row) {
                self.rows.push((self.rows[found].0, place));
            }
        }
        self.rows[..self.wanted_from].sort_unstable();
        self.rows[self.wanted_from..].sort_unstable();
        device.set_routed_tokens(
            self.rows.iter().map(|&(_, row)| RoutedToken { row, weight: 1.0 }),
            &mut self.routed,
        );
    }

    /// From here on in the step, there are only the rows whose logits are wanted.
    pub(super) fn keep_logits_rows(&mut self) {
        self.only_wanted = true;
    }

    pub(super) fn add(
        &mut self,
        device: &mut D,
        updates: &[Option<LoraWeights<D>>],
        x: &D::Rows,
        out: &mut D::Rows,
    ) {
        let stage = if self.only_wanted { self.wanted_from..self.rows.len() } else { 0..self.wanted_from };
        let mut end = stage.start;
        for rows in self.rows[stage].chunk_by(|a, b| a.0 == b.0) {
            let own = end..end + rows.len();
            end = own.end;
            let Some(update) = &updates[usize::from(rows[0].0)] else { continue };
            let mut spaces = self.space.iter_mut().zip(update.widths);
            let [gathered, thin, added] = [(); 3].map(|()| {
                spaces.next().and_then(|(space, width)| space.get_mut(&width)).expect("made with the update")
            });
            device.gather(x, &self.routed, own.clone(), gathered);
            device.matmul(gathered, &update.down, thin);
            device.matmul(thin, &update.up, added);
            device.scatter_add(added, &self.routed, own, out);
        }
    }
}
