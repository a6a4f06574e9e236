//! Decides which new backend takes over the device of which old one, in a reload or an upgrade.

use std::collections::BTreeMap;
use std::path::Path;

use roundhouse_native::{Placement, PreviousDevice};

use crate::drivers::{DeviceUse, DevicesInUse};

impl DeviceUse {
    /// `None` where there is nothing to keep to: the CPU was asked for, or the model can run nowhere else.
    pub(super) fn new(claim: &DeviceClaim, device: Placement) -> Option<Self> {
        claim.may_use_a_gpu().then(|| Self {
            backend: claim.backend.to_owned(),
            model: claim.model.display().to_string(),
            device: device.to_string(),
        })
    }

    fn previous_device(&self) -> PreviousDevice {
        match self.device.parse() {
            Ok(Placement::Cpu) => PreviousDevice::Cpu,
            Ok(Placement::Gpu(id)) => PreviousDevice::Gpu(id),
            Ok(Placement::Auto) | Err(_) => PreviousDevice::Unknown,
        }
    }
}

/// A native backend of the config that is being loaded.
pub(super) struct DeviceClaim<'a> {
    pub(super) backend: &'a str,
    pub(super) model: &'a Path,
    pub(super) device: Placement,
}

impl DeviceClaim<'_> {
    fn may_use_a_gpu(&self) -> bool {
        self.device != Placement::Cpu && !roundhouse_native::is_encoder(self.model)
    }
}

/// Whether a backend takes over from an old one, from the best evidence to the weakest. By the last two, a
/// new model gets the GPU that another gives up, as it would after a restart.
const SUCCESSIONS: [fn(&DeviceClaim, &DeviceUse) -> bool; 4] = [
    |new, old| new.backend == old.backend && new.model == Path::new(&old.model),
    |new, old| new.model == Path::new(&old.model),
    |new, old| new.backend == old.backend && old.previous_device() != PreviousDevice::Cpu,
    |_, old| old.previous_device() != PreviousDevice::Cpu,
];

impl DevicesInUse {
    /// By its name, the device of each backend that takes over from an old one. `claims` are all of the
    /// config's, changed or not.
    pub(super) fn assign_to_successors<'a>(
        &self,
        claims: impl Iterator<Item = DeviceClaim<'a>>,
    ) -> BTreeMap<String, PreviousDevice> {
        let mut claims = Vec::from_iter(claims.filter(DeviceClaim::may_use_a_gpu));
        let Self::Known(uses) = self else {
            return claims.iter().map(|claim| (claim.backend.to_owned(), PreviousDevice::Unknown)).collect();
        };
        let mut left = Vec::from_iter(uses);
        let mut devices = BTreeMap::new();
        // A model that had replicas on both, and keeps one, keeps the GPU.
        left.sort_by_key(|old| old.previous_device() == PreviousDevice::Cpu);
        // One that names its GPU takes over only there, so it chooses first.
        claims.sort_by_key(|claim| claim.device == Placement::Auto);
        for succeeds in SUCCESSIONS {
            for claim in &claims {
                let fits = |old: &&DeviceUse| {
                    succeeds(claim, old)
                        && (claim.device == Placement::Auto || old.device.parse() == Ok(claim.device))
                };
                if !devices.contains_key(claim.backend)
                    && let Some(index) = left.iter().position(fits)
                {
                    devices.insert(claim.backend.to_owned(), left.remove(index).previous_device());
                }
            }
        }
        devices
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each backend is written as its name, its model and its device. The result has those under `auto`.
    fn handed_down(old: &[&str], new: &[&str]) -> Vec<String> {
        fn claim(text: &str) -> DeviceClaim<'_> {
            let words = Vec::from_iter(text.split(' '));
            DeviceClaim { backend: words[0], model: Path::new(words[1]), device: words[2].parse().unwrap() }
        }
        let uses = old
            .iter()
            .map(|text| claim(text))
            .map(|old| DeviceUse::new(&DeviceClaim { device: Placement::Auto, ..old }, old.device).unwrap());
        let devices =
            DevicesInUse::Known(uses.collect()).assign_to_successors(new.iter().map(|text| claim(text)));
        let automatic = new.iter().map(|text| claim(text)).filter(|claim| claim.device == Placement::Auto);
        let describe = |claim: DeviceClaim| match devices.get(claim.backend) {
            Some(PreviousDevice::Gpu(id)) => id.to_string(),
            Some(other) => format!("{other:?}"),
            None => "free".to_owned(),
        };
        automatic.map(describe).collect()
    }

    #[test]
    fn a_model_keeps_its_device_under_any_name() {
        let old = ["a x cuda:1", "b y cpu"];
        assert_eq!(handed_down(&old, &["a x auto", "b y auto"]), ["cuda:1", "Cpu"]);
        assert_eq!(handed_down(&old, &["a y auto", "b x auto"]), ["Cpu", "cuda:1"]);
        assert_eq!(
            handed_down(&["a x cuda:0", "b x cuda:1"], &["b x auto", "c x auto"]),
            ["cuda:1", "cuda:0"]
        );
        assert_eq!(handed_down(&["a x cuda:0", "b x cuda:1"], &["c x auto", "d x cuda:0"]), ["cuda:1"]);
        assert_eq!(handed_down(&["a x cpu", "b x hip:0"], &["c x auto"]), ["hip:0"]);
    }

    #[test]
    fn a_new_model_gets_a_gpu_that_is_given_up_and_is_otherwise_free_to_choose() {
        assert_eq!(handed_down(&["a x cuda:0", "b y cuda:1"], &["b z auto"]), ["cuda:1"]);
        assert_eq!(handed_down(&["a x cuda:0"], &["b y auto", "c z auto"]), ["cuda:0", "free"]);
        assert_eq!(handed_down(&["a x cuda:0"], &["a x cpu", "b y auto"]), ["cuda:0"]);
        assert_eq!(handed_down(&["a x cuda:0"], &["a x cuda:0", "b y auto"]), ["free"]);
        assert_eq!(handed_down(&["a x cpu"], &["a y auto"]), ["free"]);
    }
}
