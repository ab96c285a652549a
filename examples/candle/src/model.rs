//! One rank's part of GPT-2: the layers of its stage, and of each a shard of the heads and the MLP.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use elastic_buffer::{GridGroups, Group};

use crate::bridge::Bridge;

/// The fields of `config.json` that the model uses.
#[derive(serde::Deserialize)]
pub struct Config {
    pub n_layer: usize,
    pub n_head: usize,
    pub n_embd: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
    pub eos_token_id: Option<u32>,
    pub activation_function: String,
    n_inner: Option<usize>,
    layer_norm_epsilon: f64,
}

pub struct Stage<'a> {
    bridge: &'a Bridge,
    stages: &'a Group,
    /// The token embedding. The first stage looks tokens up in it, and the last scores them.
    tokens: Option<Tensor>,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: Norm,
    /// How many tokens the layers have seen.
    seen: usize,
}

impl<'a> Stage<'a> {
    pub fn load(
        file: &Path,
        config: &Config,
        groups: &'a GridGroups,
        bridge: &'a Bridge,
    ) -> Result<Self> {
        // SAFETY: nothing may write the file while it is mapped, which ends with this function.
        // A download gets this name only once it is complete.
        let file = unsafe { MmapedSafetensors::new(file)? };
        let weights = Weights { file, config, ranks: &groups.tensor, device: &bridge.device };
        let (stages, width) = (&groups.pipeline, config.n_embd);
        let count = config.n_layer / stages.num_ranks();
        let layers = (0..count).map(|index| weights.layer(stages.rank() * count + index));
        let tokens = || weights.whole("wte.weight", &[config.vocab_size, width]);
        Ok(Self {
            bridge,
            stages,
            tokens: (stages.is_first() || stages.is_last()).then(tokens).transpose()?,
            positions: weights.whole("wpe.weight", &[config.n_positions, width])?,
            layers: layers.collect::<Result<_>>()?,
            norm: weights.norm("ln_f")?,
            seen: 0,
        })
    }

    /// Whether the KV cache is empty.
    pub fn is_fresh(&self) -> bool {
        self.seen == 0
    }

    /// Empties the KV cache, so that the next step reads the whole text again.
    pub fn forget(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.cache = None);
        self.seen = 0;
    }

    /// Reads the tokens of `text` that it has not seen, and gives the likeliest to follow. All ranks
    /// call it, and get the same.
    pub fn next_token(&mut self, text: &[u32]) -> Result<u32> {
        let input = &text[self.seen..];
        let (bridge, stages, device) = (self.bridge, self.stages, &self.bridge.device);
        let positions = self.positions.narrow(0, self.seen, input.len())?;
        let mut x = match &self.tokens {
            Some(tokens) if stages.is_first() => {
                (tokens.embedding(&Tensor::new(input, device)?)? + positions)?
            }
            _ => {
                let x = positions.zeros_like()?;
                bridge.recv(&x, stages.prev_rank())?;
                x
            }
        };

        let mask = causal_mask(self.seen, input.len(), device)?;
        for layer in &mut self.layers {
            x = layer.forward(x, &mask, bridge)?;
        }
        self.seen += input.len();

        let token = match &self.tokens {
            Some(tokens) if stages.is_last() => {
                let last = self.norm.forward(&x.narrow(0, input.len() - 1, 1)?)?;
                last.matmul(&tokens.t()?)?.argmax(1)?
            }
            _ => {
                bridge.send(&x, stages.next_rank())?;
                Tensor::zeros(1, DType::U32, device)?
            }
        };
        // The first stage goes on from this token, and all stages must see the end of the text.
        bridge.broadcast(&token, stages.last_rank())?;
        bridge.synchronize()?;
        Ok(token.squeeze(0)?.to_scalar()?)
    }
}

/// What to add to the scores of `new` tokens, so that none attends to a later one.
fn causal_mask(seen: usize, new: usize, device: &Device) -> Result<Tensor> {
    let all = seen + new;
    let row = |query| (0..all).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 });
    Ok(Tensor::from_vec((seen..all).flat_map(row).collect(), (new, all), device)?)
}

struct Layer {
    attention_norm: Norm,
    qkv: ByColumns,
    attention_out: ByRows,
    mlp_norm: Norm,
    mlp_in: ByColumns,
    mlp_out: ByRows,
    head_size: usize,
    /// The keys and values of this rank's heads, each as (head, token, `head_size`).
    cache: Option<(Tensor, Tensor)>,
}

impl Layer {
    /// `x` is (token, width), and the same on all ranks of the stage. So is the result.
    fn forward(&mut self, x: Tensor, mask: &Tensor, bridge: &Bridge) -> Result<Tensor> {
        let attended = self.attend(&self.attention_norm.forward(&x)?, mask)?;
        let x = (x + self.attention_out.forward(&attended, bridge)?)?;
        let hidden = self.mlp_in.forward(&self.mlp_norm.forward(&x)?)?.gelu()?;
        Ok((x + self.mlp_out.forward(&hidden, bridge)?)?)
    }

    /// Heads are independent of each other, so this needs no other rank.
    fn attend(&mut self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let qkv = self.qkv.forward(x)?.reshape((x.dim(0)?, 3, (), self.head_size))?;
        let qkv = qkv.permute((1, 2, 0, 3))?.contiguous()?;
        let (q, mut k, mut v) = (qkv.get(0)?, qkv.get(1)?, qkv.get(2)?);
        if let Some((keys, values)) = &self.cache {
            (k, v) = (Tensor::cat(&[keys, &k], 1)?, Tensor::cat(&[values, &v], 1)?);
        }
        let scores = (q.matmul(&k.t()?)? / (self.head_size as f64).sqrt())?.broadcast_add(mask)?;
        let weights = scores.broadcast_sub(&scores.max_keepdim(2)?)?.exp()?;
        let attended = weights.broadcast_div(&weights.sum_keepdim(2)?)?.matmul(&v)?;
        self.cache = Some((k, v));
        Ok(attended.transpose(0, 1)?.flatten_from(1)?)
    }
}

/// A linear map of which each rank has some columns, and so computes some of the outputs.
struct ByColumns {
    weight: Tensor,
    bias: Tensor,
}

impl ByColumns {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.matmul(&self.weight)?.broadcast_add(&self.bias)?)
    }
}

/// A linear map of which each rank has the rows for its own inputs, and so one term of a sum.
struct ByRows {
    weight: Tensor,
    bias: Tensor,
}

impl ByRows {
    fn forward(&self, x: &Tensor, bridge: &Bridge) -> Result<Tensor> {
        let y = x.matmul(&self.weight)?;
        bridge.all_reduce(&y)?;
        Ok(y.broadcast_add(&self.bias)?)
    }
}

struct Norm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f64,
}

impl Norm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        let deviation = (x.sqr()?.mean_keepdim(1)? + self.epsilon)?.sqrt()?;
        Ok(x.broadcast_div(&deviation)?.broadcast_mul(&self.weight)?.broadcast_add(&self.bias)?)
    }
}

/// Cuts a rank's shards out of the checkpoint. Only they go to the device.
struct Weights<'a> {
    file: MmapedSafetensors,
    config: &'a Config,
    ranks: &'a Group,
    device: &'a Device,
}

impl Weights<'_> {
    fn layer(&self, number: usize) -> Result<Layer> {
        let name = |part| format!("h.{number}.{part}");
        let width = self.config.n_embd;
        let inner = self.config.n_inner.unwrap_or(4 * width);
        Ok(Layer {
            attention_norm: self.norm(&name("ln_1"))?,
            qkv: self.by_columns(&name("attn.c_attn"), 3, width)?,
            attention_out: self.by_rows(&name("attn.c_proj"), width)?,
            mlp_norm: self.norm(&name("ln_2"))?,
            mlp_in: self.by_columns(&name("mlp.c_fc"), 1, inner)?,
            mlp_out: self.by_rows(&name("mlp.c_proj"), inner)?,
            head_size: width / self.config.n_head,
            cache: None,
        })
    }

    /// The checkpoint has `maps` linear maps side by side, and a rank needs its shard of each.
    fn by_columns(&self, name: &str, maps: usize, outputs: usize) -> Result<ByColumns> {
        let width = self.config.n_embd;
        let weight = self.read(&format!("{name}.weight"), &[width, maps * outputs])?;
        let bias = self.read(&format!("{name}.bias"), &[maps * outputs])?;
        Ok(ByColumns {
            weight: self.shard(weight.reshape((width, maps, outputs))?, 2)?.flatten_from(1)?,
            bias: self.shard(bias.reshape((maps, outputs))?, 1)?.flatten_all()?,
        })
    }

    fn by_rows(&self, name: &str, inputs: usize) -> Result<ByRows> {
        let width = self.config.n_embd;
        Ok(ByRows {
            weight: self.shard(self.read(&format!("{name}.weight"), &[inputs, width])?, 0)?,
            bias: self.whole(&format!("{name}.bias"), &[width])?,
        })
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        Ok(Norm {
            weight: self.whole(&format!("{name}.weight"), &[self.config.n_embd])?,
            bias: self.whole(&format!("{name}.bias"), &[self.config.n_embd])?,
            epsilon: self.config.layer_norm_epsilon,
        })
    }

    fn shard(&self, tensor: Tensor, dim: usize) -> Result<Tensor> {
        let (len, ranks) = (tensor.dim(dim)?, self.ranks.num_ranks());
        ensure!(len % ranks == 0, "{len} columns do not divide among {ranks} ranks of a stage");
        let shard = tensor.narrow(dim, self.ranks.rank() * len / ranks, len / ranks)?;
        Ok(shard.force_contiguous()?.to_device(self.device)?)
    }

    fn whole(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(self.read(name, shape)?.to_device(self.device)?)
    }

    fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let load = |name: &str| self.file.load(name, &Device::Cpu).ok();
        let tensor = load(name).or_else(|| load(&format!("transformer.{name}")));
        let tensor = tensor.with_context(|| format!("the weights lack {name}"))?;
        let found = tensor.dims();
        ensure!(found == shape, "{name} is {found:?}, but config.json makes it {shape:?}");
        Ok(tensor.to_dtype(DType::F32)?)
    }
}
