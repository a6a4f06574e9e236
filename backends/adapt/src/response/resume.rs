//! Makes the job for a choice in whatever state it is: not begun, between two segments, or broken off by an
//! engine that failed. It refuses to continue where the result would differ from an unbroken reply.

use roundhouse_api::{Capabilities, Error, ErrorKind, Input, Level, Prompt};

use crate::ResponseState;
use crate::postprocess::choice::Choice;
use crate::postprocess::job::Job;
use crate::postprocess::output_state::OutputState;
use crate::postprocess::transcript::Transcript;
use crate::preprocess::detokenize::detokenize;
use crate::preprocess::files::ModelFiles;

impl ResponseState {
    /// Adapts `job`, which has only the prompt, to what `choice` has generated so far.
    pub(crate) fn job_for_choice(
        &self,
        choice: &Choice,
        mut job: Job,
        capabilities: &Capabilities,
    ) -> Result<Job, Error> {
        // Far apart, so that a choice does not repeat the first choice of a nearby seed.
        let apart = ((choice.index % self.request.n) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        job.choice = choice.index;
        job.generation.seed = self.request.seed.map(|seed| seed.wrapping_add(apart));
        job.generation.prompt_logprobs &= !choice.is_open();

        let opening = (choice.generated() == 0 && !choice.is_between_segments())
            .then(|| self.opening(&job))
            .transpose()?;
        let (output_state, transcript) = match &opening {
            Some((output_state, transcript)) => (output_state, Some(transcript)),
            None => (choice.output_state(), choice.transcript()),
        };
        job.generation.constraint = output_state.constraint().map(|constraint| self.constraint(constraint));
        job.generation.keep_special_tokens = output_state.reads_marks();
        if output_state.may_transition() {
            job.generation.stop_hints = [].into();
        }
        if choice.is_within_a_segment() {
            check_state(&job, capabilities)?;
        }
        match (&self.model.files, transcript) {
            (Some(files), Some(transcript)) if job.exact => {
                self.append_transcript(files, transcript, choice.generated(), &mut job)?
            }
            _ if opening.is_some() => {}
            _ => return Err(cannot("only its engine knows its tokens")),
        }
        Ok(Job { opening: opening.map(Box::new), ..job })
    }

    fn opening(&self, job: &Job) -> Result<(OutputState, Transcript), Error> {
        let prompt = job.choice / self.request.n;
        let constraints = self.constraints.clone();
        let mut transcript = Transcript::default();
        let output_state =
            match (job.generation.input.level(), self.prompts[prompt].syntax.clone(), self.model.tokenizer())
            {
                (Level::Chat, ..) => OutputState::relayed(constraints, self.model.relayed_format()),
                (_, Some(syntax), Some(tokenizer))
                    if matches!(self.request.prompts[prompt], Prompt::Chat(_)) =>
                {
                    let (output_state, prefix) = OutputState::steered(constraints, syntax);
                    transcript.steer(&if prefix.is_empty() {
                        vec![]
                    } else {
                        tokenizer.encode_rendered(&prefix)?
                    });
                    output_state
                }
                _ => OutputState::plain(constraints),
            };
        Ok((output_state, transcript))
    }

    /// Puts the transcript after the prompt.
    fn append_transcript(
        &self,
        files: &ModelFiles,
        transcript: &Transcript,
        generated: usize,
        job: &mut Job,
    ) -> Result<(), Error> {
        let generation = &mut job.generation;
        let resumes_a_character = Choice::keeps_partial_characters(generation);
        if transcript.ends_inside_a_character() && !resumes_a_character && generation.logprobs.is_some() {
            return Err(cannot("it broke off inside a character that has logprobs"));
        }
        let ids = transcript.ids(&files.tokenizer, resumes_a_character);
        if ids.is_empty() && generated == 0 {
            return Ok(());
        }
        generation.input = match &generation.input {
            Input::Tokens(prompt) => Input::Tokens([&prompt[..], &ids].concat().into()),
            Input::Text(prompt) => {
                let mut plain = ids.split(|id| files.tokenizer.is_added(*id));
                if plain.any(|ids| files.tokenizer.escaper.finds(&detokenize(files, ids).text)) {
                    return Err(cannot("it spells a control token"));
                }
                Input::Text(format!("{prompt}{}", detokenize(files, &ids).text).into())
            }
            Input::Chat(_) => return Err(cannot("only its engine knows its tokens")),
        };
        let kept = generated.saturating_sub(transcript.shortfall(&ids));
        job.room = job.room.saturating_sub(kept);
        if job.room > 0 {
            job.room =
                job.room.min(self.room("prompt", job.prompt_tokens + ids.len(), &generation.capabilities)?);
        }
        generation.max_tokens = Some(job.room);
        generation.min_tokens = generation.min_tokens.saturating_sub(kept);
        Ok(())
    }
}

/// Refuses to continue a segment whose engine held state that another engine would lack.
fn check_state(Job { generation, exact, .. }: &Job, capabilities: &Capabilities) -> Result<(), Error> {
    let sampling = generation.sampling;
    let counts_output = [sampling.presence_penalty, sampling.frequency_penalty] != [0.0; 2]
        || (sampling.repetition_penalty != 1.0 && capabilities.repetition_skips_prompt);
    let states = [
        (!exact, "only its engine knows its tokens"),
        (generation.constraint.is_some(), "it is held to a grammar"),
        (generation.seed.is_some() && !sampling.is_greedy(), "it has a seed"),
        (counts_output, "its penalties count what was generated"),
        (!generation.forwarded.is_empty(), "a forwarded field may have a state in the engine"),
    ];
    states.into_iter().find(|(has, _)| *has).map_or(Ok(()), |(_, reason)| Err(cannot(reason)))
}

fn cannot(reason: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the reply cannot be continued: {reason}"))
}
