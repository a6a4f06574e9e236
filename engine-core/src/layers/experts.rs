//! A feed-forward that is a mixture of experts, of which a router chooses a few for each token.
//!
//! The choice is made on the host, and each expert then runs on the rows that chose it. So experts are
//! ordinary matrices, in any format, and a row's sum is in the order of its experts whatever the batch.

use anyhow::{Result, ensure};
use roundhouse_kernels::Device;

use super::MlpConfig;
use super::linear::{Linear, LinearConfig, Part};
use super::loader::Loader;
use super::mlp::Mlp;
use super::router::{Router, Scoring};
use super::runtime::{Runtime, Widths};
use crate::config::Fields;

/// The sizes and the variant of a mixture of experts.
#[derive(Clone, Copy)]
pub(crate) struct ExpertsConfig {
    pub(crate) count: usize,
    /// The number of experts that each token is routed to.
    pub(crate) chosen: usize,
    pub(crate) expert: MlpConfig,
    pub(crate) scoring: Scoring,
    /// Whether the weights of the chosen add up to one, before they are multiplied by `scale`.
    pub(crate) normalised: bool,
    pub(crate) scale: f32,
    pub(crate) router_bias: bool,
    /// Whether the router has a norm of the residual of its own, and a factor for each expert.
    pub(crate) router_scales: bool,
    /// An expert that every token goes through.
    pub(crate) shared: Option<MlpConfig>,
    /// Whether that is weighted by the sigmoid of a gate.
    pub(crate) shared_gate: bool,
    /// The width that tokens are projected to for the routed experts, if it is not the model's.
    pub(crate) latent: Option<usize>,
}

impl ExpertsConfig {
    /// Experts that are weighted by the softmax of the chosen. `size` is the name of the field with their width.
    pub(crate) fn read(fields: &Fields, size: &str) -> Result<Self> {
        let spellings = ["num_local_experts", "n_routed_experts"];
        let count =
            fields.count(spellings.into_iter().find(|name| fields.has(name)).unwrap_or("num_experts"))?;
        let chosen = fields.count("num_experts_per_tok")?;
        ensure!(chosen <= count, "`num_experts_per_tok` is {chosen}, and there are only {count} experts");
        fields.expect("n_group", 1)?;
        Ok(Self {
            count,
            chosen,
            expert: MlpConfig::read(fields, size)?,
            scoring: Scoring::Softmax,
            normalised: fields.get("norm_topk_prob")?.unwrap_or(true),
            scale: fields.optional_number("routed_scaling_factor")?.unwrap_or(1.0),
            router_bias: false,
            router_scales: false,
            shared: None,
            shared_gate: false,
            latent: None,
        })
    }
}

/// The router and the experts of one layer.
pub(super) struct Experts<D: Device> {
    router: Router,
    router_norm: Option<D::Rows>,
    router_matrix: D::Matrix,
    experts: Vec<Mlp<D>>,
    shared: Option<Mlp<D>>,
    /// The matrices to the experts' width, and back.
    latent: Option<[Linear<D>; 2]>,
    /// The width of an expert's inputs and outputs.
    width: usize,
    router_bias: Vec<f32>,
}

impl<D: Device> Experts<D> {
    pub(super) fn load(load: &mut Loader<D>, module: &str, config: &ExpertsConfig) -> Result<Self> {
        let hidden = load.config.hidden;
        let count = config.count;
        let width = config.latent.unwrap_or(hidden);
        let gate = format!("{module}.gate");

        let mut parts = vec![Part::new(gate.clone(), count)];
        parts.extend(config.shared_gate.then(|| Part::new(format!("{module}.shared_expert_gate"), 1)));
        let router_matrix = load.matrix(&parts, hidden, false)?;
        let mut values_or = |is_stored: bool, name: &str, len: usize, default: f32| match is_stored {
            true => load.values(&format!("{gate}.{name}"), len),
            false => Ok(vec![default; len]),
        };
        let router_bias =
            values_or(config.router_bias, "bias", if config.router_bias { count } else { 0 }, 0.0)?;
        let scales = values_or(config.router_scales, "per_expert_scale", count, 1.0)?;
        let router = Router {
            chosen: config.chosen,
            scoring: config.scoring,
            normalised: config.normalised,
            biases: values_or(config.scoring == Scoring::Sigmoid, "e_score_correction_bias", count, 0.0)?,
            scales: scales.into_iter().map(|scale| scale * config.scale).collect(),
            has_shared_gate: config.shared_gate,
        };
        let mut router_norm = None;
        if config.router_scales {
            let mut weights = load.values(&format!("{gate}.scale"), hidden)?;
            weights.iter_mut().for_each(|weight| *weight /= (hidden as f32).sqrt());
            router_norm = Some(load.device.upload(&weights, hidden)?);
        }

        let routed = LinearConfig { takes_adapters: false, ..LinearConfig::new(width, false) };
        let expert = |index| Mlp::load(load, &format!("{module}.experts.{index}"), &config.expert, routed);
        let experts = (0..count).map(expert).collect::<Result<_>>()?;
        let dense = LinearConfig::new(hidden, config.expert.biased);
        let shared =
            config.shared.map(|shared| Mlp::load(load, &format!("{module}.shared_expert"), &shared, dense));
        let mut latent = None;
        if config.latent.is_some() {
            let down = Linear::whole(load, format!("{module}.fc1_latent_proj"), width, dense)?;
            let up = Linear::whole(
                load,
                format!("{module}.fc2_latent_proj"),
                hidden,
                LinearConfig { inputs: width, ..dense },
            )?;
            latent = Some([down, up]);
        }
        ensure!(width <= hidden, "`moe_latent_size` is above `hidden_size`");
        let gates = count + usize::from(config.shared_gate);
        load.reserve(Widths { inner: width, mixed: hidden, gates, sum: width, ..Widths::default() })?;
        Ok(Self {
            router,
            router_norm,
            router_matrix,
            experts,
            shared: shared.transpose()?,
            latent,
            width,
            router_bias,
        })
    }

    fn route(&self, runtime: &mut Runtime<D>, hidden: usize) {
        let Runtime { device, rows: x, routing, epsilon, .. } = runtime;
        let mut input = &x.normed;
        if let Some(weights) = &self.router_norm {
            D::set_width(&mut x.mixed, hidden);
            device.add_norm(&mut x.residual, None, weights, *epsilon, &mut x.mixed);
            input = &x.mixed;
        }
        D::set_width(&mut x.gates, self.experts.len() + usize::from(self.router.has_shared_gate));
        device.logits(input, &self.router_matrix, &mut x.gates);
        device.read(&x.gates, &mut routing.logits);
        routing
            .logits
            .iter_mut()
            .zip(self.router_bias.iter().cycle())
            .for_each(|(logit, bias)| *logit += bias);
        self.router.choose(routing);
        device.set_routed_tokens(
            routing.routes.iter().map(|(_, routed_token)| *routed_token),
            &mut routing.routed,
        );
    }

    /// From `normed` to `delta`.
    pub(super) fn forward(&self, runtime: &mut Runtime<D>, hidden: usize) {
        self.route(runtime, hidden);
        let Runtime { device, rows: x, lora, routing, .. } = runtime;
        let mut input = &x.normed;
        if let Some([down, _]) = &self.latent {
            down.apply(device, lora, &x.normed, &mut x.delta);
            input = &x.delta;
        }
        D::set_width(&mut x.sum, self.width);
        device.zeros(input, &mut x.sum);
        let mut end = 0;
        for routes in routing.routes.chunk_by(|a, b| a.0 == b.0) {
            let own = end..end + routes.len();
            end = own.end;
            let work = [&mut x.projected, &mut x.gated];
            if let Some(expert) = self.experts.get(routes[0].0 as usize) {
                D::set_width(&mut x.inner, self.width);
                device.gather(input, &routing.routed, own.clone(), &mut x.inner);
                expert.apply(device, lora, &x.inner, work, &mut x.mixed);
            } else if let Some(shared) = &self.shared {
                shared.apply(device, lora, input, work, &mut x.mixed);
            }
            device.scatter_add(&x.mixed, &routing.routed, own, &mut x.sum);
        }

        if let Some([_, up]) = &self.latent {
            D::set_width(&mut x.inner, self.width);
            device.copy(&x.sum, &mut x.inner);
            up.apply(device, lora, &x.inner, &mut x.delta);
        } else {
            device.copy(&x.sum, &mut x.delta);
        }
        if let Some(shared) = &self.shared
            && !self.router.has_shared_gate
        {
            shared.apply(device, lora, &x.normed, [&mut x.projected, &mut x.gated], &mut x.mixed);
            device.add_scaled(&mut x.delta, &x.mixed, 1.0);
        }
    }
}
