//! Copies the entries of a model's caches to the host and back, for the cache on disk.

use anyhow::Result;
use roundhouse_kernels::{Device, KvShape};

use super::runtime::Runtime;
use crate::scheduler::CacheKind;

/// The pools that each have a part of an entry of this kind.
fn pools_of<P>(
    kind: CacheKind,
    pools: impl IntoIterator<Item = P>,
    shapes: &[KvShape],
) -> impl Iterator<Item = P> {
    let kind_of = |shape: &KvShape| if shape.windowed { CacheKind::Window } else { CacheKind::Block };
    pools.into_iter().zip(shapes).filter(move |(_, shape)| kind_of(shape) == kind).map(|(pool, _)| pool)
}

impl<D: Device> Runtime<D> {
    pub(super) fn entry_bytes(&self, kind: CacheKind) -> usize {
        match (kind, &self.states) {
            (CacheKind::State, Some(states)) => D::state_bytes(states),
            _ => pools_of(kind, &self.kv_pools, &self.kv_shapes).map(D::block_bytes).sum(),
        }
    }

    pub(super) fn read_entry(&mut self, kind: CacheKind, place: u32, out: &mut Vec<u8>) -> Result<()> {
        if let (CacheKind::State, Some(states)) = (kind, &self.states) {
            return self.device.read_state(states, place, out);
        }
        pools_of(kind, &self.kv_pools, &self.kv_shapes)
            .try_for_each(|pool| self.device.read_block(pool, place, out))
    }

    pub(super) fn write_entry(&mut self, mut bytes: &[u8], kind: CacheKind, place: u32) -> Result<()> {
        if let (CacheKind::State, Some(states)) = (kind, &mut self.states) {
            return self.device.write_state(bytes, states, place);
        }
        for pool in pools_of(kind, &mut self.kv_pools, &self.kv_shapes) {
            let (part, rest) = bytes.split_at(D::block_bytes(pool));
            self.device.write_block(part, pool, place)?;
            bytes = rest;
        }
        Ok(())
    }
}
