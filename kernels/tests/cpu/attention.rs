use roundhouse_kernels::{BLOCK_TOKENS, Batch, Cpu, Device, Isa, KvShape};

use crate::{assert_agrees, cpu, noise};

#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    kv: usize,
    dim: usize,
}

impl Heads {
    fn width(self) -> usize {
        (self.queries + 2 * self.kv) * self.dim
    }

    fn frequencies(self) -> Vec<f32> {
        (0..self.dim / 2).map(|i| 0.7f32.powi(i as i32)).collect()
    }

    /// Runs one sequence, `chunk` tokens at a step, after `neighbour` tokens of another in each.
    fn attend(self, mut cpu: Cpu, qkv: &[f32], chunk: usize, neighbour: usize) -> Vec<f32> {
        let mut kv = cpu.kv_pool(KvShape { layers: 2, kv_heads: self.kv, head_dim: self.dim }, 12).unwrap();
        let frequencies = cpu.upload(&self.frequencies(), self.dim / 2).unwrap();
        let mut results = Vec::new();
        for (step, rows) in qkv.chunks(chunk * self.width()).enumerate() {
            let mut batch = Batch::default();
            if neighbour > 0 {
                batch.push(&vec![0; neighbour], 0, &[4], 0);
            }
            batch.push(&vec![0; rows.len() / self.width()], step * chunk, &[7, 2, 11, 0, 5], 0);
            let rows = [&noise(9, neighbour * self.width()), rows].concat();
            let mut rows = cpu.upload(&rows, self.width()).unwrap();
            let mut rotations = cpu.rows(batch.tokens.len(), self.dim).unwrap();
            let mut out = cpu.rows(batch.tokens.len(), self.queries * self.dim).unwrap();
            cpu.rotations(&frequencies, &batch, &mut rotations);
            cpu.rope_and_store(&mut rows, &rotations, &batch, &mut kv, 1);
            cpu.attention(&rows, &batch, &kv, 1, &mut out);
            results.extend(&cpu.download(&out).unwrap()[neighbour * self.queries * self.dim..]);
        }
        results
    }

    fn formula(self, qkv: &[f32]) -> Vec<f32> {
        let (half, frequencies) = (self.dim / 2, self.frequencies());
        let head = |token: usize, head: usize| &qkv[token * self.width() + head * self.dim..][..self.dim];
        let rotated = |token: usize, index: usize| -> Vec<f32> {
            let x = head(token, index);
            let turn = |i: usize| {
                let (sin, cos) = (token as f32 * frequencies[i % half]).sin_cos();
                if i < half { x[i] * cos - x[i + half] * sin } else { x[i] * cos + x[i - half] * sin }
            };
            (0..self.dim).map(turn).collect()
        };
        let tokens = qkv.len() / self.width();
        let keys: Vec<Vec<_>> =
            (0..self.kv).map(|h| (0..tokens).map(|t| rotated(t, self.queries + h)).collect()).collect();
        let mut out = Vec::new();
        for (token, index) in (0..tokens).flat_map(|token| (0..self.queries).map(move |index| (token, index)))
        {
            let (query, shared) = (rotated(token, index), index / (self.queries / self.kv));
            let score = |key: &Vec<f32>| query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>();
            let weights: Vec<f32> = keys[shared][..=token]
                .iter()
                .map(|key| (score(key) / (self.dim as f32).sqrt()).exp())
                .collect();
            let value = |t: usize, d: usize| head(t, self.queries + self.kv + shared)[d];
            let mixed = |d| (0..=token).map(|t| weights[t] * value(t, d)).sum::<f32>();
            out.extend((0..self.dim).map(|d| mixed(d) / weights.iter().sum::<f32>()));
        }
        out
    }
}

pub fn agrees_for_awkward_shapes(isa: Isa) {
    for (queries, kv, dim, tokens) in
        [(1, 1, 2, 1), (2, 2, 16, 33), (9, 3, 64, 21), (7, 1, 20, 50), (14, 1, 4, 17)]
    {
        let heads = Heads { queries, kv, dim };
        let qkv: Vec<f32> = noise(5, tokens * heads.width()).iter().map(|x| x * 2.0).collect();
        // The pool rounds keys and values to float16.
        assert_agrees(isa, |cpu| heads.attend(cpu, &qkv, 19, 3), &heads.formula(&qkv), 3e-3);
    }
}

pub fn gives_the_same_bits_however_the_tokens_are_split(isa: Isa) {
    for heads in [Heads { queries: 6, kv: 2, dim: 24 }, Heads { queries: 1, kv: 1, dim: 32 }] {
        let qkv = noise(6, 53 * heads.width());
        let whole = heads.attend(cpu(isa, 1), &qkv, 53, 0);
        for chunk in (1..=13).chain([BLOCK_TOKENS, 31]) {
            assert_eq!(heads.attend(cpu(isa, 1 + chunk % 3), &qkv, chunk, chunk % 5), whole);
        }
    }
}

pub fn a_later_nan_does_not_reach_earlier_tokens(isa: Isa) {
    let heads = Heads { queries: 1, kv: 1, dim: 16 };
    let mut qkv = noise(7, 20 * heads.width());
    let clean = heads.attend(cpu(isa, 1), &qkv, 20, 0);
    qkv[16 * heads.width()..][..heads.width()].fill(f32::NAN);
    let poisoned = heads.attend(cpu(isa, 1), &qkv, 20, 0);
    assert_eq!(poisoned[..16 * 16], clean[..16 * 16]);
    assert!(poisoned[16 * 16..].iter().all(|x| x.is_nan()));
}
