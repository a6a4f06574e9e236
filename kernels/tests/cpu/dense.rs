//! Checks the CPU's float matrix products and row operations against their formulas.

use std::sync::{Arc, RwLock};

use half::bf16;
use roundhouse_kernels::check::tame_blocks;
use roundhouse_kernels::{Activation, Batch, Columns, Cpu, Device, Dtype, Isa, Tensor};

use crate::quantised::formats;
use crate::{assert_agrees, cpu, noise};

const DTYPES: [Dtype; 3] = [Dtype::Bf16, Dtype::F16, Dtype::F32];

pub struct Stored {
    dtype: Dtype,
    columns: usize,
    bytes: Vec<u8>,
}

impl Stored {
    pub fn random(dtype: Dtype, rows: usize, columns: usize) -> Self {
        if dtype.is_quantised() {
            let mut rng = fastrand::Rng::with_seed(rows as u64);
            return Self::of_bytes(dtype, rows, columns, || rng.u8(..));
        }
        let mut bytes = vec![0; rows * dtype.row_bytes(columns).unwrap()];
        dtype.narrow_row(&noise(rows as u64, rows * columns), &mut bytes);
        Self { dtype, columns, bytes }
    }

    pub fn of_bytes(dtype: Dtype, rows: usize, columns: usize, byte: impl FnMut() -> u8) -> Self {
        let mut bytes =
            Vec::from_iter(std::iter::repeat_with(byte).take(rows * dtype.row_bytes(columns).unwrap()));
        tame_blocks(dtype, &mut bytes);
        Self { dtype, columns, bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape().0 * self.columns];
        self.dtype.widen_row(&self.bytes, &mut values);
        values
    }
}

impl Tensor for Stored {
    fn dtype(&self) -> Dtype {
        self.dtype
    }
    fn shape(&self) -> (usize, usize) {
        (self.bytes.len() / self.dtype.row_bytes(self.columns).unwrap(), self.columns)
    }
    fn read(&self, first_row: usize, out: &mut [u8]) -> std::io::Result<()> {
        out.copy_from_slice(
            &self.bytes[first_row * self.dtype.row_bytes(self.columns).unwrap()..][..out.len()],
        );
        Ok(())
    }
}

pub fn multiply(cpu: &mut Cpu, x: &[f32], parts: &[&dyn Tensor]) -> Vec<f32> {
    let (outputs, inputs) = (parts.iter().map(|part| part.shape().0).sum(), parts[0].shape().1);
    let (weights, mut out) = (cpu.matrix(parts).unwrap(), cpu.rows(x.len() / inputs, outputs).unwrap());
    let x = cpu.upload(x, inputs).unwrap();
    cpu.matmul(&x, &weights, &mut out);
    cpu.download(&out).unwrap()
}

pub fn matmul_agrees_for_awkward_shapes(isa: Isa) {
    let shapes = (1..=13).map(|rows| (rows, 37, 70)).chain([
        (1, 1, 1),
        (25, 129, 17),
        (3, 64, 128),
        (14, 1200, 131),
        (17, 96, 33),
        (67, 160, 70),
    ]);
    for (dtype, (rows, inputs, outputs)) in shapes.flat_map(|shape| DTYPES.map(|dtype| (dtype, shape))) {
        // Values that bfloat16 holds exactly, so that rounding them changes nothing.
        let x: Vec<f32> = noise(1, rows * inputs).into_iter().map(|x| bf16::from_f32(x).to_f32()).collect();
        let (top, bottom) = (Stored::random(dtype, outputs, inputs), Stored::random(dtype, 5, inputs));
        let weights = [top.values(), bottom.values()].concat();
        let dot =
            |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| f64::from(*x) * f64::from(*w)).sum::<f64>();
        let formula: Vec<f32> =
            x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(move |w| dot(x, w) as f32)).collect();
        assert_agrees(isa, |mut cpu| multiply(&mut cpu, &x, &[&top, &bottom]), &formula, 1e-4);
    }
}

pub fn matmul_gives_a_row_the_same_bits_in_any_batch(isa: Isa) {
    let outputs = 100;
    // AMX takes only widths that are whole vectors of pairs.
    for (dtype, inputs) in DTYPES.map(|dtype| (dtype, 75)).into_iter().chain([(Dtype::Bf16, 96)]) {
        let (x, weights) = (noise(2, 35 * inputs), Stored::random(dtype, outputs, inputs));
        let alone: Vec<f32> =
            x.chunks(inputs).flat_map(|x| multiply(&mut cpu(isa, 1), x, &[&weights])).collect();
        let mut cpu = cpu(isa, 3);
        for rows in 2..=35 {
            assert_eq!(multiply(&mut cpu, &x[..rows * inputs], &[&weights]), alone[..rows * outputs]);
        }
    }
}

pub fn logits_never_round_their_input(isa: Isa) {
    let (x, stored) = (noise(1, 50), Stored::random(Dtype::Bf16, 20, 50));
    let formula =
        Vec::from_iter(stored.values().chunks(50).map(|w| w.iter().zip(&x).map(|(w, x)| w * x).sum::<f32>()));
    let kernel = |mut cpu: Cpu| {
        let (x, weights, mut out) =
            (cpu.upload(&x, 50).unwrap(), cpu.matrix(&[&stored]).unwrap(), cpu.rows(1, 20).unwrap());
        cpu.logits(&x, &weights, &mut out);
        cpu.download(&out).unwrap()
    };
    assert_agrees(isa, kernel, &formula, 1e-5);
}

pub fn embed_returns_the_stored_rows(isa: Isa) {
    for dtype in DTYPES.into_iter().chain(formats()) {
        let width = if dtype.is_quantised() { 2 * dtype.block_values() } else { 131 };
        let (mut cpu, stored, tokens) = (cpu(isa, 2), Stored::random(dtype, 35, width), [34, 0, 16, 15]);
        let (table, mut out) = (cpu.matrix(&[&stored]).unwrap(), cpu.rows(4, width).unwrap());
        let mut batch = Batch::default();
        batch.push(&tokens, 0, &[0], 2);
        cpu.embed(&table, &batch, &mut out);
        let expected = tokens.map(|token| stored.values()[token as usize * width..][..width].to_vec());
        assert_eq!(cpu.download(&out).unwrap(), expected.concat());
        cpu.keep_logits_rows(&mut out, &batch);
        assert_eq!(cpu.download(&out).unwrap(), expected[2..].concat());
    }
}

pub fn add_norm_agrees(isa: Isa) {
    for width in [1, 15, 16, 100] {
        let (x, delta, weight) = (noise(1, 3 * width), noise(2, 3 * width), noise(3, width));
        let sums: Vec<f32> = x.iter().zip(&delta).map(|(x, delta)| x + delta).collect();
        let normed = sums.chunks(width).flat_map(|row| {
            let rms = (row.iter().map(|x| x * x).sum::<f32>() / width as f32 + 0.01).sqrt();
            row.iter().zip(&weight).map(move |(x, weight)| x / rms * weight)
        });
        let kernel = |mut cpu: Cpu| {
            let [mut x, delta, weight] =
                [&x, &delta, &weight].map(|values| cpu.upload(values, width).unwrap());
            let mut out = cpu.rows(3, width).unwrap();
            cpu.add_norm(&mut x, Some(&delta), &weight, 0.01, &mut out);
            [cpu.download(&x).unwrap(), cpu.download(&out).unwrap()].concat()
        };
        assert_agrees(isa, kernel, &sums.iter().copied().chain(normed).collect::<Vec<_>>(), 1e-5);
    }
}

pub fn gated_silu_agrees(isa: Isa) {
    for (width, scale) in [(1, 1.0), (16, 5.0), (203, 20.0), (203, 300.0)] {
        let x: Vec<f32> = noise(4, 4 * width).iter().map(|x| x * scale).collect();
        let formula: Vec<f32> = x
            .chunks(2 * width)
            .flat_map(|row| (0..width).map(move |i| row[i] / (1.0 + (-row[i]).exp()) * row[width + i]))
            .collect();
        let kernel = |mut cpu: Cpu| {
            let (x, mut out) = (cpu.upload(&x, 2 * width).unwrap(), cpu.rows(2, width).unwrap());
            cpu.gated(Activation::Silu, Columns(&x, 0), Columns(&x, width), &mut out);
            cpu.download(&out).unwrap()
        };
        assert_agrees(isa, kernel, &formula, 2e-6);
    }
}

/// Can be kept by the device, but lets no packer finish: that thread waits here for `gate`.
#[derive(Clone)]
struct Slow {
    stored: Arc<Stored>,
    gate: Arc<RwLock<()>>,
    fails: bool,
}

impl Tensor for Slow {
    fn dtype(&self) -> Dtype {
        self.stored.dtype
    }
    fn shape(&self) -> (usize, usize) {
        self.stored.shape()
    }
    fn share(&self) -> Option<Box<dyn Tensor + Send>> {
        Some(Box::new(self.clone()))
    }
    fn read(&self, first_row: usize, out: &mut [u8]) -> std::io::Result<()> {
        let _open = (std::thread::current().name() == Some("packer")).then(|| self.gate.read());
        if self.fails {
            Err(std::io::ErrorKind::UnexpectedEof.into())
        } else {
            self.stored.read(first_row, out)
        }
    }
}

pub fn weights_that_are_not_packed_yet_give_the_same_bits(isa: Isa) {
    let gate = Arc::new(RwLock::new(()));
    let _closed = gate.write();
    let (mut cpu, mut batch) = (cpu(isa, 2), Batch::default());
    batch.push(&[99], 0, &[0], 0);
    for (dtype, inputs) in DTYPES.into_iter().flat_map(|dtype| [(dtype, 76), (dtype, 75)]).chain([
        (Dtype::Q4_0, 96),
        (Dtype::Q6_K, 256),
        (Dtype::FP8_G64, 128),
    ]) {
        let slow =
            Slow { stored: Stored::random(dtype, 100, inputs).into(), gate: gate.clone(), fails: false };
        for x in [1, 2, 15].map(|rows| noise(3, rows * inputs)) {
            assert_eq!(
                multiply(&mut cpu, &x, &[&slow, &slow]),
                multiply(&mut cpu, &x, &[&*slow.stored, &*slow.stored])
            );
        }
        let mut embed = |tensor: &Slow| {
            let (mut cpu, mut out) = (crate::cpu(isa, 1), cpu.rows(1, inputs).unwrap());
            let table = cpu.matrix(&[tensor]).unwrap();
            cpu.embed(&table, &batch, &mut out);
            cpu.download(&out)
        };
        assert_eq!(embed(&slow).unwrap(), slow.stored.values()[99 * inputs..]);
        assert!(
            embed(&Slow { fails: true, ..slow }).unwrap_err().to_string().contains("cannot read the weights")
        );
    }
}
