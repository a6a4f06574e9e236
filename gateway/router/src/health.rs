//! When an engine leaves the rotation, and when it returns.

const FAILURES_TO_LEAVE: u32 = 3;
const SUCCESSES_TO_RETURN: u32 = 2;

/// Probes and requests are counted apart, since an engine may answer every probe and fail every request.
#[derive(Default)]
pub(crate) struct Health {
    failed_probes: u32,
    failed_requests: u32,
    /// While it is out, its successes in a row.
    out: Option<u32>,
}

/// Something that happened, and that tells of an engine's health.
#[derive(Clone, Copy)]
pub(crate) enum HealthSignal {
    Answered,
    MissedProbe,
    /// A token, which shows life whatever the probes say.
    Delivered,
    FailedRequest,
}

impl Health {
    pub(crate) fn is_in(&self) -> bool {
        self.out.is_none()
    }

    /// Returns whether it has just left or returned.
    pub(crate) fn note(&mut self, signal: HealthSignal) -> bool {
        let was_in = self.is_in();
        match (signal, self.out) {
            (HealthSignal::Answered, None) => self.failed_probes = 0,
            (HealthSignal::Delivered, None) => *self = Self::default(),
            (HealthSignal::MissedProbe, None) => self.failed_probes += 1,
            (HealthSignal::FailedRequest, None) => self.failed_requests += 1,
            (HealthSignal::Answered | HealthSignal::Delivered, Some(successes)) => {
                self.out = Some(successes + 1)
            }
            (HealthSignal::MissedProbe | HealthSignal::FailedRequest, Some(_)) => self.out = Some(0),
        }
        if self.failed_probes.max(self.failed_requests) >= FAILURES_TO_LEAVE {
            *self = Self { out: Some(0), ..Self::default() };
        }
        self.out = self.out.filter(|successes| *successes < SUCCESSES_TO_RETURN);
        was_in != self.is_in()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_is_ejected_after_consecutive_failures_and_returns_after_consecutive_successes() {
        for (signals, is_in) in [
            ("mm", true),
            ("mmm", false),
            ("mmamm", true),
            ("mmdmmdmm", true),
            ("fafaf", false),
            ("ffdff", true),
            ("mmma", false),
            ("mmmama", false),
            ("mmmaa", true),
            ("fffaaff", true),
        ] {
            let mut health = Health::default();
            let all = [
                ('a', HealthSignal::Answered),
                ('m', HealthSignal::MissedProbe),
                ('d', HealthSignal::Delivered),
                ('f', HealthSignal::FailedRequest),
            ];
            let changes = signals
                .chars()
                .filter(|c| health.note(all.iter().find(|signal| signal.0 == *c).unwrap().1))
                .count();
            assert_eq!((health.is_in(), changes % 2 == 0), (is_in, is_in), "{signals}");
        }
    }
}
