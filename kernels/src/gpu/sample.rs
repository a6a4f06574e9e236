//! Draws on their way to the device, and tokens on their way back.

use std::collections::VecDeque;

use anyhow::{Context, Result};

use super::driver::Kernel;
use super::queue::{Owned, Queue};
use super::rows::{MAX_ROWS, Rows};
use super::transfer::{Feed, Staging, Ticket};
use crate::{MAX_TOP_LOGPROBS, SampleRequest, SampledToken};

pub(super) const THREADS: usize = 1024;
/// The sizes of the structures in `sample.cu`.
pub(super) const RESULT_WORDS: usize = 4 + 2 * MAX_TOP_LOGPROBS;
const DRAW_WORDS: usize = 16;
const EDIT_WORDS: usize = 3;

/// The sampling kernel, its buffers, and the samples that have been started and not read.
pub(super) struct Sampling {
    kernel: Kernel,
    /// The next step may embed tokens straight from here.
    pub(super) results: Owned,
    feed: Feed,
    biases: Vec<(u32, f32)>,
    staging: Staging,
    started: VecDeque<Ticket>,
}

impl Sampling {
    pub(super) fn new(queue: &mut Queue, kernel: Kernel) -> Result<Self> {
        Ok(Self {
            kernel,
            results: queue.allocate(MAX_ROWS * RESULT_WORDS * size_of::<u32>())?,
            feed: Feed::default(),
            biases: Vec::new(),
            staging: Staging::default(),
            started: VecDeque::new(),
        })
    }

    pub(super) fn start(
        &mut self,
        queue: &mut Queue,
        logits: &Rows,
        sample_requests: &[SampleRequest],
    ) -> Result<()> {
        assert!(logits.wide && sample_requests.len() == logits.len && self.started.len() < 2);
        // The device starts on the step while the draws are written down.
        queue.flush()?;
        self.feed.words.clear();
        self.feed.words.resize(sample_requests.len() * DRAW_WORDS, 0);
        for (index, draw) in sample_requests.iter().enumerate() {
            assert!(draw.allowed.is_none_or(|allowed| allowed.len() == logits.width.div_ceil(32)));
            let words = self.encode(draw, sample_requests.len() * DRAW_WORDS);
            self.feed.words[index * DRAW_WORDS..][..DRAW_WORDS].copy_from_slice(&words);
        }
        let [list, edits] = self.feed.send(queue, [0, sample_requests.len() * DRAW_WORDS])?;
        let arguments = [logits.memory.handle, logits.width as u64, list, edits, self.results.handle];
        queue.launch(self.kernel, [sample_requests.len(), 1], &arguments);
        let bytes = sample_requests.len() * RESULT_WORDS * size_of::<u32>();
        self.started.push_back(self.staging.request(queue, self.results.handle, bytes)?);
        Ok(())
    }

    /// Also appends the draw's mask and edits to those that begin at the word `first_edit`.
    fn encode(&mut self, draw: &SampleRequest, first_edit: usize) -> [u32; DRAW_WORDS] {
        let sampler = draw.sampler;
        // Threads apply the biases side by side, so a token may have only one.
        self.biases.clone_from(&sampler.logit_bias);
        self.biases.sort_unstable_by_key(|(token, _)| *token);
        let merged = |same: &[(u32, f32)]| (same[0].0, same.iter().map(|(_, bias)| bias).sum());
        let mask = draw.allowed.map_or(u32::MAX, |allowed| {
            let words = &mut self.feed.words;
            let padded = allowed.len().next_multiple_of(EDIT_WORDS);
            let start = words.len();
            words.extend_from_slice(allowed);
            words.resize(start + padded, 0);
            ((start - first_edit) / EDIT_WORDS) as u32
        });
        let mut append = |edits: &mut dyn Iterator<Item = (u32, f32)>| {
            self.feed.words.extend(edits.flat_map(|(token, amount)| [token, amount.to_bits(), 0]));
            ((self.feed.words.len() - first_edit) / EDIT_WORDS) as u32
        };
        [
            sampler.repetition_penalty.to_bits(),
            sampler.presence_penalty.to_bits(),
            sampler.frequency_penalty.to_bits(),
            sampler.temperature.to_bits(),
            sampler.top_p.to_bits(),
            sampler.min_p.to_bits(),
            sampler.typical_p.to_bits(),
            (draw.random as f32).to_bits(),
            sampler.top_k.min(i32::MAX as u32),
            draw.forced.unwrap_or(u32::MAX),
            draw.logprobs.map_or(u32::MAX, |count| u32::from(count).min(MAX_TOP_LOGPROBS as u32)),
            mask,
            append(&mut std::iter::empty()),
            append(&mut draw.seen.iter().map(|(token, generated)| (*token, *generated as f32))),
            append(&mut self.biases.chunk_by(|a, b| a.0 == b.0).map(merged)),
            append(&mut draw.banned.iter().map(|token| (*token, 0.0))),
        ]
    }

    pub(super) fn finish(&mut self, queue: &mut Queue, out: &mut [Option<SampledToken>]) -> Result<()> {
        queue.flush()?;
        let ticket = self.started.pop_front().context("no draws were started")?;
        let results: &[[u32; RESULT_WORDS]] =
            bytemuck::cast_slice(self.staging.receive(queue, ticket)?).as_chunks().0;
        assert_eq!(results.len(), out.len());
        for ([token, outcome, logprob, alternatives, top @ ..], out) in results.iter().zip(out) {
            let top = top.as_chunks().0.iter().take(*alternatives as usize);
            *out = (*outcome > 0).then(|| SampledToken {
                token: *token,
                logprob: (*outcome == 2).then_some(f32::from_bits(*logprob)),
                top: top.map(|[token, logprob]| (*token, f32::from_bits(*logprob))).collect(),
            });
        }
        Ok(())
    }
}
