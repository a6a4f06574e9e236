//! The job for one choice as it stands: not begun, between two legs, or broken off by another engine.

use roundhouse_api::{Error, ErrorKind, Input, Level, Offer, Prompt};

use crate::Draft;
use crate::choice::Choice;
use crate::course::Course;
use crate::files::Files;
use crate::plan::Job;
use crate::reading::spell_ids;
use crate::transcript::Transcript;

impl Draft {
    /// `job` is that of the choice's prompt.
    pub(crate) fn rest(&self, choice: &Choice, mut job: Job, offer: &Offer) -> Result<Job, Error> {
        // Far apart, so that a choice does not repeat the first choice of a nearby seed.
        let apart = ((choice.index % self.request.n) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (job.choice, job.generation.seed) =
            (choice.index, self.request.seed.map(|seed| seed.wrapping_add(apart)));
        job.generation.prompt_logprobs &= !choice.is_open();

        let opening =
            (choice.generated() == 0 && !choice.is_turning()).then(|| self.opening(&job)).transpose()?;
        let (course, transcript) = match &opening {
            Some((course, transcript)) => (course, Some(transcript)),
            None => (choice.course(), choice.transcript()),
        };
        job.generation.constraint = course.constraint().map(|constraint| self.constraint(constraint));
        job.generation.spells_special = course.reads_marks();
        if course.may_turn() {
            job.generation.stop_hints = [].into();
        }
        if choice.is_within_a_leg() {
            check_state(&job, offer)?;
        }
        match (&self.model.files, transcript) {
            (Some(files), Some(transcript)) if job.exact => {
                self.go_on(files, transcript, choice.generated(), &mut job)?
            }
            _ if opening.is_some() => {}
            _ => return Err(cannot("only its engine knows its tokens")),
        }
        Ok(Job { opening: opening.map(Box::new), ..job })
    }

    fn opening(&self, job: &Job) -> Result<(Course, Transcript), Error> {
        let (prompt, demands, mut transcript) =
            (job.choice / self.request.n, self.demands.clone(), Transcript::default());
        let course = match (job.generation.input.level(), self.prompts[prompt].syntax, self.model.tokenizer())
        {
            (Level::Chat, ..) => Course::relayed(demands, !self.model.settings.keeps_reasoning),
            (_, Some(syntax), Some(tokenizer)) if matches!(self.request.prompts[prompt], Prompt::Chat(_)) => {
                let (course, words) = Course::steered(demands, syntax);
                transcript.steer(&if words.is_empty() {
                    vec![]
                } else {
                    tokenizer.encode_rendered(&words)?
                });
                course
            }
            _ => Course::plain(demands),
        };
        Ok((course, transcript))
    }

    /// Puts the transcript after the prompt.
    fn go_on(
        &self,
        files: &Files,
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
                if plain.any(|ids| files.tokenizer.shield.finds(&spell_ids(files, ids).text)) {
                    return Err(cannot("it spells a control token"));
                }
                Input::Text(format!("{prompt}{}", spell_ids(files, &ids).text).into())
            }
            Input::Chat(_) => return Err(cannot("only its engine knows its tokens")),
        };
        let kept = generated.saturating_sub(transcript.shortfall(&ids));
        job.room = job.room.saturating_sub(kept);
        if job.room > 0 {
            job.room = job.room.min(self.room("prompt", job.prompt_tokens + ids.len(), &generation.offer)?);
        }
        generation.max_tokens = Some(job.room);
        generation.min_tokens = generation.min_tokens.saturating_sub(kept);
        Ok(())
    }
}

/// Refuses to go on with a leg that has left a state in its engine.
fn check_state(Job { generation, exact, .. }: &Job, offer: &Offer) -> Result<(), Error> {
    let sampling = generation.sampling;
    let counts_output = [sampling.presence_penalty, sampling.frequency_penalty] != [0.0; 2]
        || (sampling.repetition_penalty != 1.0 && offer.repetition_skips_prompt);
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
