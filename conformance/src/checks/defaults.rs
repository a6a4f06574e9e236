//! Sampling values that a server applies unasked.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, temperature, "Without `temperature`, it is 1.", |p| neutral(p, &SETTINGS[0])),
    check!(Required, top_p, "Without `top_p`, it is 1.", |p| neutral(p, &SETTINGS[1])),
    check!(Advice, top_k, "Without `top_k`, every token may be drawn.", |p| neutral(p, &SETTINGS[2])),
    check!(Advice, min_p, "Without `min_p`, it is 0.", |p| neutral(p, &SETTINGS[3])),
    check!(Required, frequency_penalty, "Without `frequency_penalty`, it is 0.", |p| neutral(
        p,
        &SETTINGS[4]
    )),
    check!(Required, presence_penalty, "Without `presence_penalty`, it is 0.", |p| neutral(p, &SETTINGS[5])),
    check!(Advice, repetition_penalty, "Without `repetition_penalty`, it is 1.", |p| neutral(
        p,
        &SETTINGS[6]
    )),
];

async fn neutral(p: &Probe, setting: &Setting) -> Outcome {
    assure!(
        p.is_neutral(setting).await?,
        "one text without it, and another with `{}: {}`",
        setting.name,
        setting.neutral
    );
    Ok(())
}
