//! BERT: learned positions, attention over the whole text, and a layer norm after each sum.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use roundhouse_kernels::{Batch, Cpu, Device, Dtype, Tensor};

use super::EncoderInput;
use super::config::{Config, Family};
use super::pooling::Pooling;
use crate::weights::{StoredTensor, Weights};

type Matrix = <Cpu as Device>::Matrix;
type Rows = <Cpu as Device>::Rows;

/// An encoder's weights on the CPU, and the buffers of a step.
pub(super) struct Bert {
    cpu: Cpu,
    config: Config,
    words: Matrix,
    /// The sum of a position's and a token type's embeddings: all positions of the first type, then of the second.
    places: Matrix,
    first_norm: Rows,
    layers: Vec<Layer>,
    head: Head,
    x: Rows,
    delta: Rows,
    qkv: Rows,
    attended: Rows,
    inner: Rows,
}

/// A norm also holds the bias of the product before it.
struct Layer {
    qkv: Matrix,
    qkv_bias: Rows,
    output: Matrix,
    attention_norm: Rows,
    up: Matrix,
    up_bias: Rows,
    down: Matrix,
    mlp_norm: Rows,
}

/// What turns the last layer's states into a text's result.
enum Head {
    Pool(Pooling),
    /// Two layers over the first token.
    Score {
        dense: Matrix,
        bias: Vec<f32>,
        weights: Vec<f32>,
        offset: f32,
    },
}

impl Bert {
    /// Each text's embedding, or its one score from 0 to 1.
    pub(super) fn encode(&mut self, texts: &[&EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let (words, places, spans) = self.lay_out(texts);
        let Self { cpu, x, delta, qkv, attended, inner, .. } = self;
        let Config { hidden, heads, epsilon, family, .. } = self.config;
        cpu.embed(&self.words, &words, x);
        cpu.embed(&self.places, &places, delta);
        cpu.add_layer_norm(x, delta, &self.first_norm, epsilon);
        let reads_first_only = matches!(self.head, Head::Score { .. });
        for (index, layer) in self.layers.iter().enumerate() {
            cpu.matmul(x, &layer.qkv, qkv);
            cpu.whole_attention(qkv, &layer.qkv_bias, &spans, heads, attended);
            if reads_first_only && index + 1 == self.layers.len() {
                cpu.keep_logits_rows(attended, &words);
                cpu.keep_logits_rows(x, &words);
            }
            cpu.matmul(attended, &layer.output, delta);
            cpu.add_layer_norm(x, delta, &layer.attention_norm, epsilon);

            cpu.matmul(x, &layer.up, inner);
            cpu.bias_and_gelu(inner, &layer.up_bias);
            cpu.matmul(inner, &layer.down, delta);
            cpu.add_layer_norm(x, delta, &layer.mlp_norm, epsilon);
        }
        Ok(match &self.head {
            Head::Pool(pooling) => {
                let states = cpu.download(x)?;
                let pool = |(rows, text): (&Range<usize>, &&EncoderInput)| {
                    pooling.apply(&states[rows.start * hidden..rows.end * hidden], hidden, text.prompt_len)
                };
                spans.iter().zip(texts).map(pool).collect()
            }
            Head::Score { dense, bias, weights, offset } => {
                cpu.matmul(x, dense, delta);
                let activate = |x: f32| if family == Family::DistilBert { x.max(0.0) } else { x.tanh() };
                let score = |row: &[f32]| {
                    let terms = row
                        .iter()
                        .zip(bias)
                        .zip(weights)
                        .map(|((x, bias), weight)| activate(x + bias) * weight);
                    vec![1.0 / (1.0 + (-terms.sum::<f32>() - offset).exp())]
                };
                cpu.download(delta)?.chunks(hidden).map(score).collect()
            }
        })
    }

    /// The rows of `words`, those of `places`, and each text's part of them.
    fn lay_out(&self, texts: &[&EncoderInput]) -> (Batch, Batch, Vec<Range<usize>>) {
        let Config { positions, token_types, padding, .. } = self.config;
        let mut words = Batch::default();
        let mut places = Batch::default();
        let mut spans = Vec::new();
        for text in texts {
            let start = words.tokens.len();
            let mut next = padding.map_or(0, |padding| padding + 1);
            spans.push(start..start + text.ids.len());
            words.logits_indices.push(start as u32);
            words.tokens.extend(&text.ids);
            for (index, &id) in text.ids.iter().enumerate() {
                let mut position = id;
                if Some(id) != padding {
                    position = next;
                    next += 1;
                }
                let is_second_type = token_types > 1 && index >= text.second_part;
                places.tokens.push(position + if is_second_type { positions as u32 } else { 0 });
            }
        }
        (words, places, spans)
    }

    /// `blocks` is a format for the layers' matrices, and `tokens` the most in one call.
    pub(super) fn load(
        cpu: Cpu,
        config: Config,
        weights: Weights,
        blocks: Option<Dtype>,
        tokens: usize,
    ) -> Result<Self> {
        let Config { family, vocabulary, hidden, intermediate, positions, token_types, .. } = config;
        // A model that was saved with a head has its body under its family's name.
        let root = weights.names().find_map(|name| name.strip_suffix("embeddings.word_embeddings.weight"));
        let root = root.unwrap_or_default().to_owned();
        let mut load = Loader { cpu, weights, hidden };

        let mut table = |name, rows| {
            load.weights.take(&format!("{root}embeddings.{name}_embeddings.weight"), &[rows, hidden])
        };
        let words = table("word", vocabulary)?;
        let by_position = table("position", positions)?.values()?;
        let by_type =
            if token_types == 0 { vec![0.0; hidden] } else { table("token_type", token_types)?.values()? };
        let places =
            by_type.chunks(hidden).take(2).flat_map(|kind| by_position.iter().zip(kind.iter().cycle()));
        let places = StoredTensor::of_values(&Vec::from_iter(places.map(|(a, b)| a + b)), hidden);
        let words = load.cpu.matrix(&[&words])?;
        let places = load.cpu.matrix(&[&places])?;
        let first_norm = load.norm(vec![0.0; hidden], &format!("{root}embeddings.LayerNorm"))?;

        let (stack, names) = match family {
            Family::DistilBert => ("transformer", DISTILLED_NAMES),
            _ => ("encoder", NAMES),
        };
        let layers = (0..config.layers).map(|index| {
            let [query, key, value, output, attention_norm, up, down, mlp_norm] =
                names.map(|name| format!("{root}{stack}.layer.{index}.{name}"));
            let (qkv, qkv_bias) = load.linear(&[&query, &key, &value], [hidden, hidden], blocks)?;
            let (output, output_bias) = load.linear(&[&output], [hidden, hidden], blocks)?;
            let (up, up_bias) = load.linear(&[&up], [intermediate, hidden], blocks)?;
            let (down, down_bias) = load.linear(&[&down], [hidden, intermediate], blocks)?;
            Ok(Layer {
                qkv,
                qkv_bias: load.cpu.upload(&qkv_bias, 3 * hidden)?,
                output,
                attention_norm: load.norm(output_bias, &attention_norm)?,
                up,
                up_bias: load.cpu.upload(&up_bias, intermediate)?,
                down,
                mlp_norm: load.norm(down_bias, &mlp_norm)?,
            })
        });
        let layers = layers.collect::<Result<_>>()?;
        let head = config
            .pooling
            .clone()
            .map_or_else(|| load.scorer(family, &root), |pooling| Ok(Head::Pool(pooling)))?;
        // Heads for other tasks may be left over, but no layer.
        if let Some(name) = load.weights.names().find(|name| name.contains(".layer.")) {
            bail!("the weights hold `{name}`, for which config.json has no place");
        }

        let mut cpu = load.cpu;
        let [x, delta, qkv, attended, inner] =
            [hidden, hidden, 3 * hidden, hidden, intermediate].map(|width| cpu.rows(tokens, width));
        let x = x?;
        let delta = delta?;
        let qkv = qkv?;
        let attended = attended?;
        let inner = inner?;
        Ok(Self { cpu, config, words, places, first_norm, layers, head, x, delta, qkv, attended, inner })
    }
}

const NAMES: [&str; 8] = [
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
];
const DISTILLED_NAMES: [&str; 8] = [
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
];

/// Reads an encoder's tensors into the CPU's matrices.
struct Loader {
    cpu: Cpu,
    weights: Weights,
    hidden: usize,
}

impl Loader {
    fn values(&mut self, module: &str, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.weights.take(&format!("{module}.{name}"), shape)?.values()
    }

    fn norm(&mut self, mut terms: Vec<f32>, module: &str) -> Result<Rows> {
        let is_old = self.weights.names().any(|name| name.ends_with(".gamma"));
        for name in if is_old { ["gamma", "beta"] } else { ["weight", "bias"] } {
            terms.extend(self.values(module, name, &[self.hidden])?);
        }
        self.cpu.upload(&terms, self.hidden)
    }

    /// Stacks `modules`, and their biases.
    fn linear(
        &mut self,
        modules: &[&str],
        shape: [usize; 2],
        blocks: Option<Dtype>,
    ) -> Result<(Matrix, Vec<f32>)> {
        let mut parts = Vec::new();
        let mut bias = Vec::new();
        for module in modules {
            let stored = self.weights.take(&format!("{module}.weight"), &shape)?;
            parts.push(match blocks {
                Some(blocks) => {
                    stored.rounded(blocks)?.context("`quantize` needs widths that are multiples of 32")?
                }
                None => stored,
            });
            bias.extend(self.values(module, "bias", &shape[..1])?);
        }
        Ok((self.cpu.matrix(&Vec::from_iter(parts.iter().map(|part| part as &dyn Tensor)))?, bias))
    }

    fn scorer(&mut self, family: Family, root: &str) -> Result<Head> {
        let (first, second) = match family {
            Family::Bert => (&*format!("{root}pooler.dense"), "classifier"),
            Family::Roberta => ("classifier.dense", "classifier.out_proj"),
            Family::DistilBert => ("pre_classifier", "classifier"),
        };
        let (dense, bias) = self.linear(&[first], [self.hidden; 2], None)?;
        let weights = self.values(second, "weight", &[1, self.hidden])?;
        Ok(Head::Score { dense, bias, weights, offset: self.values(second, "bias", &[1])?[0] })
    }
}
