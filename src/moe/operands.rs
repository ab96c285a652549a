//! The tensors that one half of a call reads or writes, and their checks.

use crate::base::{DType, Error, Result};
use crate::device::{RawTensor, TensorRef};
use crate::protocol::abi::MoeArgs;
use crate::runtime::Runtime;

const MAX_HIDDEN: usize = 1 << 20;

/// The optional tensors. Each is set by a method in `tensors.rs`, which describes it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    Ids,
    Weights,
    Placement,
    Scales,
    Sources,
    Counts,
    Offsets,
    Ends,
    KeptIds,
    RankOffsets,
    Load,
    Absent,
    Carried,
    Bias,
    SecondBias,
}

impl Operand {
    fn name(self) -> &'static str {
        [
            "ids",
            "weights",
            "placement",
            "scales",
            "sources",
            "counts",
            "offsets",
            "ends",
            "kept ids",
            "rank_offsets",
            "load",
            "count of the absent",
            "carried weights",
            "bias",
            "second bias",
        ][self as usize]
    }
}

/// The tensors and options of one half. `T` is a borrowed tensor.
pub(crate) struct Tensors<T> {
    pub rows: T,
    pub hidden: usize,
    /// Indexed by `Operand`.
    pub optional: [Option<T>; 15],
    /// The number of scales in a row, and whether they are column-major.
    pub scales: (usize, bool),
    /// `Some` to quantise, and `Some(true)` for scales that are powers of two.
    pub quantize: Option<bool>,
    pub zero_padding: bool,
    /// The alignment of the offsets, in a layout that is not grouped.
    pub alignment: Option<usize>,
    /// A third bias was given, which the call refuses.
    pub extra_bias: bool,
}

pub(crate) type Operands<'a> = Tensors<TensorRef<'a>>;

impl<T> Tensors<T> {
    pub fn new(rows: T, hidden: usize) -> Self {
        Self {
            rows,
            hidden,
            optional: Default::default(),
            scales: (0, false),
            quantize: None,
            zero_padding: false,
            alignment: None,
            extra_bias: false,
        }
    }

    pub fn with(mut self, operand: Operand, tensor: T) -> Self {
        self.optional[operand as usize] = Some(tensor);
        self
    }

    pub fn has(&self, operand: Operand) -> bool {
        self.optional[operand as usize].is_some()
    }

    pub fn map<U>(mut self, borrow_raw: impl Fn(T) -> U) -> Tensors<U> {
        let Self { hidden, scales, quantize, zero_padding, alignment, extra_bias, .. } = self;
        let empty = Tensors::new(borrow_raw(self.rows), hidden);
        let mut mapped = Tensors { scales, quantize, zero_padding, alignment, extra_bias, ..empty };
        // Most operands are absent, and an array's `map` would copy each several times.
        for (from, to) in self.optional.iter_mut().zip(&mut mapped.optional) {
            if from.is_some() {
                *to = from.take().map(&borrow_raw);
            }
        }
        mapped
    }
}

impl Operands<'_> {
    /// The bytes of a row, and of its scales.
    pub fn row_bytes(&self) -> Result<(usize, usize)> {
        let scale =
            self.optional[Operand::Scales as usize].as_ref().map(|scales| scales.raw.dtype.size());
        let sizes =
            [Some(("hidden", self.hidden)), scale.map(|_| ("the scales of a row", self.scales.0))];
        if let Some((name, len)) =
            sizes.into_iter().flatten().find(|(_, len)| !(1..=MAX_HIDDEN).contains(len))
        {
            return Err(Error::invalid(format!("{name} must be 1 to {MAX_HIDDEN}, not {len}")));
        }
        Ok((self.hidden * self.rows.raw.dtype.size(), scale.map_or(0, |size| size * self.scales.0)))
    }
}

/// Checks a half's tensors one by one.
pub(crate) struct Checker<'a> {
    pub runtime: &'a Runtime,
    pub operands: &'a Operands<'a>,
    pub capturing: bool,
    /// The rows that each per-row tensor must hold.
    pub min_rows: usize,
    /// The rows that the shortest per-row tensor checked so far can hold.
    pub max_rows: usize,
}

impl<'a> Checker<'a> {
    pub fn new(
        runtime: &'a Runtime,
        operands: &'a Operands<'a>,
        capturing: bool,
        min_rows: usize,
    ) -> Self {
        Self { runtime, operands, capturing, min_rows, max_rows: i32::MAX as usize }
    }

    fn check(
        &self,
        name: &str,
        tensor: &TensorRef<'_>,
        dtypes: &[DType],
        len: usize,
    ) -> Result<RawTensor> {
        let tensor = self.runtime.check_tensor(tensor, self.capturing)?;
        if !dtypes.contains(&tensor.dtype) {
            let allowed = dtypes.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
            return Err(Error::invalid(format!(
                "the {name} must be {allowed}, not {}",
                tensor.dtype
            )));
        }
        if tensor.len < len {
            return Err(Error::invalid(format!(
                "the {name} must have {len} elements or more, not {}",
                tensor.len
            )));
        }
        // An empty tensor's address is not checked, so no kernel may see it.
        Ok(if tensor.len == 0 { RawTensor { address: 0, ..tensor } } else { tensor })
    }

    fn per_row_of(
        &mut self,
        name: &str,
        tensor: &TensorRef<'_>,
        dtypes: &[DType],
        width: usize,
    ) -> Result<RawTensor> {
        let tensor = self.check(name, tensor, dtypes, self.min_rows * width)?;
        self.max_rows = self.max_rows.min(tensor.len / width);
        Ok(tensor)
    }

    pub fn rows(&mut self, dtypes: &[DType]) -> Result<u64> {
        Ok(self.per_row_of("rows", &self.operands.rows, dtypes, self.operands.hidden)?.address)
    }

    /// Checks an optional tensor with `width` elements for each row.
    pub fn per_row(
        &mut self,
        operand: Operand,
        dtypes: &[DType],
        width: usize,
    ) -> Result<Option<RawTensor>> {
        let tensor = self.operands.optional[operand as usize].as_ref();
        tensor.map(|tensor| self.per_row_of(operand.name(), tensor, dtypes, width)).transpose()
    }

    /// Checks an optional tensor of `len` elements or more.
    pub fn fixed(
        &self,
        operand: Operand,
        dtypes: &[DType],
        len: usize,
    ) -> Result<Option<RawTensor>> {
        self.operands.optional[operand as usize]
            .as_ref()
            .map(|tensor| self.check(operand.name(), tensor, dtypes, len))
            .transpose()
    }

    pub fn ids(&mut self, width: usize, args: &mut MoeArgs) -> Result<()> {
        if let Some(ids) =
            self.per_row(Operand::Ids, &[DType::I32, DType::U32, DType::I64], width)?
        {
            (args.ids, args.num_ids, args.id_bytes) =
                (ids.address, ids.len as u64, ids.dtype.size() as u32);
        }
        Ok(())
    }

    pub fn scales(&mut self, args: &mut MoeArgs) -> Result<()> {
        let (count, column_major) = self.operands.scales;
        let Some(scales) = self.per_row(Operand::Scales, DType::ALL, count)? else {
            return Ok(());
        };
        let (size, row_bytes) = (scales.dtype.size(), count * scales.dtype.size());
        if column_major && size > 4 {
            return Err(Error::invalid(format!(
                "column-major scales have 1 to 4 bytes each, not {size}"
            )));
        }
        // A row of scales moves as words where it can.
        let words = !column_major && row_bytes % 4 == 0 && scales.address % 4 == 0;
        let size = if words { 4 } else { size };
        let strides =
            if column_major { (size, scales.len / count * size) } else { (row_bytes, size) };
        (args.scales, args.num_scales, args.scale_bytes) =
            (scales.address, (row_bytes / size) as u32, size as u32);
        (args.scale_row_stride, args.scale_column_stride) = (strides.0 as u64, strides.1 as u64);
        Ok(())
    }
}

pub(crate) fn address(tensor: Option<RawTensor>) -> u64 {
    tensor.map_or(0, |tensor| tensor.address)
}
