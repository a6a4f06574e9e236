//! The parts that models are made of, each written once for every device.
//!
//! Each part has a config, which is plain data that a family in `models` fills in, and a form that is loaded on a
//! device. Parts ask for their tensors by one set of names, which are mostly those of Llama in transformers.

mod adapters;
mod attention;
mod block;
mod config;
mod decoder;
mod entries;
mod experts;
mod head;
mod latent;
mod linear;
mod loader;
mod mlp;
mod per_layer;
mod recurrent;
mod runtime;
mod vision;

pub(crate) use self::attention::{AttentionConfig, HeadNorms};
pub(crate) use self::block::{BlockConfig, BranchConfig, OpConfig};
pub(crate) use self::config::Config;
pub(crate) use self::decoder::{CacheSizes, Decoder, HeadLayout, KeptRows, Model};
pub(crate) use self::experts::ExpertsConfig;
pub(crate) use self::head::{HeadConfig, HeadKind};
pub(crate) use self::latent::LatentConfig;
pub(crate) use self::loader::Layout;
pub(crate) use self::mlp::MlpConfig;
pub(crate) use self::recurrent::{RecurrentConfig, RecurrentKind};
pub(crate) use self::vision::{
    AxialRope, Encoding, LANES, LayerKind, Positions, ProjectorKind, Tower, TowerConfig, lane_for,
};
