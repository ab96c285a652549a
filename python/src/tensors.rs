//! Checks or allocates PyTorch's tensors, and takes their addresses, which no other code does.
//!
//! Every call pays for this, so a valid tensor is queried as little as possible.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use elastic_buffer::{DType, RawTensor};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use smallvec::{SmallVec, smallvec};

use crate::error::{invalid, of_class};
use crate::waiting::lock;

/// The element types with PyTorch's names. A type's code is its index.
const DTYPES: [(&str, DType); 15] = [
    ("float16", DType::F16),
    ("bfloat16", DType::BF16),
    ("float32", DType::F32),
    ("float64", DType::F64),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
    ("float8_e4m3fn", DType::F8E4M3),
    ("float8_e5m2", DType::F8E5M2),
    ("bool", DType::Bool),
];

#[pyfunction]
pub fn dtypes() -> Vec<&'static str> {
    DTYPES.iter().map(|(name, _)| *name).collect()
}

const NEW: &str = "a new tensor";

type Shape = SmallVec<[usize; 4]>;

/// A checked tensor's memory, for one call.
#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Raw {
    pub tensor: RawTensor,
    /// The shape is never empty: a scalar's is `[1]`.
    pub shape: Shape,
    pub dtype: DType,
    address: usize,
}

impl Raw {
    /// The size of the last dimension.
    pub fn row_len(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// The first elements of `range`, as a tensor of `other`'s length and type.
    pub fn part_like(&self, range: Range<usize>, other: &Self) -> PyResult<RawTensor> {
        let (len, size) = (len_of(&other.shape), self.dtype.size());
        if range.end > len_of(&self.shape) || len * other.dtype.size() > range.len() * size {
            return Err(invalid(format!("{len} {} do not fit in {range:?}", other.dtype)));
        }
        let address = with_exposed_provenance_mut(self.address + range.start * size);
        // SAFETY: the elements are within this tensor.
        Ok(unsafe { RawTensor::new(address, len, other.dtype) })
    }

    /// Whether this has the shape of `part`, after one more dimension.
    pub fn is_stack_of(&self, part: &Self) -> bool {
        self.shape[1..] == part.shape[..]
    }

    /// Refuses another shape than `input`'s. The size along `free_dim`, which counts from the end
    /// if it is negative, is left to the library's check of the length.
    pub fn check_shape(&self, name: &str, input: &Self, free_dim: Option<isize>) -> PyResult<()> {
        let (ours, theirs) = (&self.shape, &input.shape);
        let free = free_dim.map(|dim| if dim < 0 { dim + theirs.len() as isize } else { dim });
        let fits = |dim: usize| ours[dim] == theirs[dim] || free == Some(dim as isize);
        if ours.len() == theirs.len() && (0..ours.len()).all(fits) {
            return Ok(());
        }
        let but = free_dim.map(|dim| format!(" but for dimension {dim}")).unwrap_or_default();
        Err(invalid(format!("{name} must have the input's shape {theirs:?}{but}, not {ours:?}")))
    }
}

/// A tensor that has just been allocated, and its memory.
type New<'py> = (Bound<'py, PyAny>, Raw);

/// Reads the tensors of one buffer. A `dtypes` argument maps each allowed type to its code, and a
/// `wanted` shape has `None` for a dimension of any size.
#[pyclass(frozen)]
pub struct TensorReader {
    /// Takes sizes, contiguous strides and a type, and gives a new tensor on the device.
    allocate: Py<PyAny>,
    tensor_class: Py<PyType>,
    device: Py<PyAny>,
    all_dtypes: Py<PyDict>,
    /// All symmetric tensors so far lie between these addresses, and nothing else does but the
    /// `pools`. The GIL orders their loads and stores.
    heap_start: AtomicUsize,
    heap_end: AtomicUsize,
    /// A tensor of a memory pool may lie at another offset on each rank.
    pools: Mutex<Vec<Range<usize>>>,
}

#[pymethods]
impl TensorReader {
    #[new]
    fn new(
        py: Python<'_>,
        device: Py<PyAny>,
        all_dtypes: Py<PyDict>,
        allocate: Py<PyAny>,
    ) -> PyResult<Self> {
        let tensor_class = py.import("torch")?.getattr("Tensor")?.extract()?;
        let (heap_start, heap_end, pools) = (usize::MAX.into(), 0.into(), Mutex::default());
        Ok(Self { allocate, tensor_class, device, all_dtypes, heap_start, heap_end, pools })
    }

    fn add_symmetric(&self, address: usize, bytes: usize) {
        self.heap_start.fetch_min(address, Relaxed);
        self.heap_end.fetch_max(address + bytes, Relaxed);
        lock(&self.pools).retain(|pool| pool.end <= address || address + bytes <= pool.start);
    }

    fn add_pool(&self, address: usize, bytes: usize) {
        lock(&self.pools).push(address..address + bytes);
    }

    /// Checks and borrows a contiguous tensor.
    #[pyo3(signature = (tensor, dtypes = None, name = "the tensor", wanted = None, /))]
    pub fn borrow(
        &self,
        tensor: &Bound<'_, PyAny>,
        dtypes: Option<&Bound<'_, PyDict>>,
        name: &str,
        wanted: Option<&Bound<'_, PyTuple>>,
    ) -> PyResult<Raw> {
        let dtype = self.check_type(tensor, dtypes, name)?;
        let read = || {
            if !tensor.call_method0(intern!(tensor.py(), "is_contiguous"))?.is_truthy()? {
                return Err(bad_strides(tensor, name, "contiguous")?);
            }
            let shape = read_shape(tensor)?;
            let len = len_of(&shape);
            let address = read_address(tensor, name, dtype, len)?;
            wanted.map_or(Ok(()), |wanted| check_wanted(name, &shape, wanted))?;
            Ok(self.raw(address, len, dtype, shape))
        };
        read().map_err(|error| explain(tensor, name, error))
    }

    /// Like `borrow`, but as a tensor of one dimension.
    #[pyo3(signature = (tensor, dtypes = None, /))]
    fn borrow_flat(
        &self,
        tensor: &Bound<'_, PyAny>,
        dtypes: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Raw> {
        let raw = self.borrow(tensor, dtypes, "the tensor", None)?;
        Ok(Raw { shape: smallvec![len_of(&raw.shape)], ..raw })
    }

    /// Allocates a tensor, and borrows it.
    #[pyo3(signature = (dtype, shape, /))]
    fn empty<'py>(
        &self,
        dtype: &Bound<'py, PyAny>,
        shape: &Bound<'py, PyTuple>,
    ) -> PyResult<New<'py>> {
        self.allocate(dtype, self.find_dtype(dtype, None, NEW)?, shape_of(shape)?)
    }

    /// Borrows a matrix that is contiguous or column-major. It also returns the number of columns,
    /// and whether it is column-major. Its length then includes the padding after each column,
    /// which is never accessed.
    fn borrow_matrix(
        &self,
        tensor: &Bound<'_, PyAny>,
        dtypes: &Bound<'_, PyDict>,
        name: &str,
        wanted: &Bound<'_, PyTuple>,
    ) -> PyResult<(Raw, usize, bool)> {
        let dtype = self.check_type(tensor, Some(dtypes), name)?;
        let read = || {
            let (py, shape) = (tensor.py(), read_shape(tensor)?);
            let is_contiguous = tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?;
            check_wanted(name, &shape, wanted)?;
            let &[rows, columns] = &shape[..] else {
                return Err(invalid(format!("{name} must have two dimensions")));
            };
            if is_contiguous {
                let len = len_of(&shape);
                let address = read_address(tensor, name, dtype, len)?;
                return Ok((self.raw(address, len, dtype, shape), columns, false));
            }
            let (row_stride, column_stride): (usize, usize) =
                tensor.call_method0(intern!(py, "stride"))?.extract()?;
            if (row_stride != 1 && rows > 1) || column_stride < rows {
                return Err(bad_strides(tensor, name, "row-major or column-major")?);
            }
            let len = columns.saturating_mul(column_stride);
            let address = read_address(tensor, name, dtype, len - (column_stride - rows))?;
            Ok((self.raw(address, len, dtype, shape), columns, true))
        };
        read().map_err(|error| explain(tensor, name, error))
    }
}

impl TensorReader {
    /// Allocates a tensor like `tensor`, and borrows it. `raw` is `tensor`, borrowed.
    pub fn empty_like<'py>(&self, tensor: &Bound<'py, PyAny>, raw: &Raw) -> PyResult<New<'py>> {
        let may_be_scalar = raw.shape[..] == [1];
        let shape = if may_be_scalar { read_shape(tensor)? } else { raw.shape.clone() };
        self.allocate(&tensor.getattr(intern!(tensor.py(), "dtype"))?, raw.dtype, shape)
    }

    fn allocate<'py>(
        &self,
        torch_dtype: &Bound<'py, PyAny>,
        dtype: DType,
        shape: Shape,
    ) -> PyResult<New<'py>> {
        let (py, len) = (torch_dtype.py(), len_of(&shape));
        let strides = (0..shape.len()).map(|dim| len_of(&shape[dim + 1..]).max(1));
        let (sizes, strides) = (PyTuple::new(py, &shape)?, PyTuple::new(py, strides)?);
        let tensor = self.allocate.bind(py).call1((sizes, strides, torch_dtype))?;
        // One of PyTorch's modes may have given another kind of tensor, which needs every check.
        let is_as_asked = tensor.is_exact_instance(self.tensor_class.bind(py))
            && tensor.getattr(intern!(py, "device"))?.eq(&self.device)?
            && tensor.getattr(intern!(py, "nbytes"))?.extract::<usize>()? == len * dtype.size();
        let address =
            if is_as_asked { tensor.call_method0(intern!(py, "data_ptr"))?.extract()? } else { 0 };
        if address == 0 {
            return self.borrow(&tensor, None, NEW, None).map(|raw| (tensor, raw));
        }
        let raw = self.raw(address, len, dtype, shape);
        // SAFETY: PyTorch has just allocated it on this reader's device, which is the buffer's.
        Ok((tensor, Raw { tensor: unsafe { raw.tensor.on_device() }, ..raw }))
    }

    /// Checks the class, the device and the element type, and returns the element type.
    fn check_type(
        &self,
        tensor: &Bound<'_, PyAny>,
        dtypes: Option<&Bound<'_, PyDict>>,
        name: &str,
    ) -> PyResult<DType> {
        let py = tensor.py();
        if !tensor.is_exact_instance(self.tensor_class.bind(py)) {
            self.check_subclass(&tensor.get_type(), name)?;
        }
        let (device, ours) = (tensor.getattr(intern!(py, "device"))?, self.device.bind(py));
        if !device.eq(ours)? {
            let reason = format!("{name} is on {device}, but the buffer is on {ours}");
            return Err(of_class("DeviceError", reason));
        }
        self.find_dtype(&tensor.getattr(intern!(py, "dtype"))?, dtypes, name)
    }

    fn find_dtype(
        &self,
        dtype: &Bound<'_, PyAny>,
        dtypes: Option<&Bound<'_, PyDict>>,
        name: &str,
    ) -> PyResult<DType> {
        let dtypes = dtypes.unwrap_or(self.all_dtypes.bind(dtype.py()));
        let Some(code) = dtypes.get_item(dtype)? else {
            let mut allowed = Vec::from_iter(dtypes.keys().iter().map(|it| it.to_string()));
            if dtypes.is(&self.all_dtypes) {
                allowed = vec!["of a real type".into()];
            }
            let reason = format!("{name} must be {}, not {dtype}", allowed.join(" or "));
            return Err(of_class("DTypeError", reason));
        };
        let known = DTYPES.get(code.extract::<usize>()?);
        known.map(|(_, dtype)| *dtype).ok_or_else(|| invalid(format!("{code} is no type")))
    }

    /// A subclass that implements PyTorch's operations itself keeps its values elsewhere.
    fn check_subclass(&self, class: &Bound<'_, PyType>, name: &str) -> PyResult<()> {
        let base = self.tensor_class.bind(class.py());
        if !class.is_subclass(base)? {
            let reason = format!("{name} must be a tensor, not {}", class.name()?);
            return Err(of_class("DTypeError", reason));
        }
        let dispatch = intern!(class.py(), "__torch_dispatch__");
        if class.getattr(dispatch)?.is(base.getattr(dispatch)?) {
            return Ok(());
        }
        Err(invalid(format!(
            "{name} has no memory of its own, since its class is {}: give the plain tensor that it \
             wraps",
            class.name()?
        )))
    }

    fn raw(&self, address: usize, len: usize, dtype: DType, shape: Shape) -> Raw {
        // SAFETY: the elements are within the storage of a new or a checked tensor. The package
        // keeps the tensor until the call returns, and PyTorch's allocator then keeps its memory in
        // the order of the stream.
        let tensor = unsafe { RawTensor::new(with_exposed_provenance_mut(address), len, dtype) };
        let heap = self.heap_start.load(Relaxed)..self.heap_end.load(Relaxed);
        let is_pooled = || lock(&self.pools).iter().any(|pool| pool.contains(&address));
        let tensor =
            if heap.contains(&address) && !is_pooled() { tensor.symmetric() } else { tensor };
        Raw { tensor, shape: if shape.is_empty() { smallvec![1] } else { shape }, dtype, address }
    }
}

fn len_of(shape: &[usize]) -> usize {
    shape.iter().fold(1, |len, &size| len.saturating_mul(size))
}

fn shape_of(sizes: &Bound<'_, PyTuple>) -> PyResult<Shape> {
    let mut shape = Shape::new();
    for size in sizes.iter_borrowed() {
        shape.push(size.extract()?);
    }
    Ok(shape)
}

fn read_shape(tensor: &Bound<'_, PyAny>) -> PyResult<Shape> {
    shape_of(tensor.getattr(intern!(tensor.py(), "shape"))?.cast()?)
}

fn check_wanted(name: &str, shape: &[usize], wanted: &Bound<'_, PyTuple>) -> PyResult<()> {
    let fits = |(want, &size): (Borrowed<'_, '_, PyAny>, &usize)| {
        want.is_none() || want.extract().is_ok_and(|want: usize| want == size)
    };
    if wanted.len() == shape.len() && wanted.iter_borrowed().zip(shape).all(fits) {
        return Ok(());
    }
    let words = wanted.iter().map(|it| if it.is_none() { "any".into() } else { it.to_string() });
    let wanted = Vec::from_iter(words).join(", ");
    Err(invalid(format!("{name} must have the shape [{wanted}], not {shape:?}")))
}

/// Returns a tensor's address, after checking that its storage holds its values in `span` elements
/// from there.
fn read_address(
    tensor: &Bound<'_, PyAny>,
    name: &str,
    dtype: DType,
    span: usize,
) -> PyResult<usize> {
    let py = tensor.py();
    let refuse = |why: String| Err(invalid(format!("{name} has no memory of its own, {why}")));
    if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return refuse("since it is a lazily negated view: call resolve_neg()".into());
    }
    let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let held = tensor.call_method0(intern!(py, "untyped_storage"))?.len()?;
    let needed = offset.saturating_add(span).saturating_mul(dtype.size());
    if span > 0 && held < needed {
        return refuse(format!(
            "since its storage has been freed or shrunk: it needs {needed} bytes, and has {held}"
        ));
    }
    let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    if span > 0 && address <= offset * dtype.size() {
        return refuse("since its storage has no data".into());
    }
    Ok(address)
}

fn bad_strides(tensor: &Bound<'_, PyAny>, name: &str, wanted: &str) -> PyResult<PyErr> {
    let (shape, strides) = (read_shape(tensor)?, tensor.call_method0("stride")?);
    let reason =
        format!("{name} must be {wanted}, but has the shape {shape:?} and the strides {strides}");
    Ok(not_dense(tensor, name).unwrap_or_else(|| of_class("NotContiguousError", reason)))
}

fn not_dense(tensor: &Bound<'_, PyAny>, name: &str) -> Option<PyErr> {
    let is_nested = tensor.getattr("is_nested").ok()?.is_truthy().ok()?;
    let layout = tensor.getattr("layout").ok()?.to_string();
    let kind = if is_nested { "nested" } else { &layout };
    (kind != "torch.strided")
        .then(|| of_class("NotContiguousError", format!("{name} must be dense, not {kind}")))
}

/// Converts what PyTorch raises when it is asked for the strides or the storage of a tensor that
/// has none.
fn explain(tensor: &Bound<'_, PyAny>, name: &str, error: PyErr) -> PyErr {
    let (py, value) = (tensor.py(), error.value(tensor.py()));
    let is_ours = value.hasattr("kind").unwrap_or(false);
    if is_ours || !error.is_instance_of::<PyException>(py) {
        return error;
    }
    not_dense(tensor, name)
        .unwrap_or_else(|| invalid(format!("{name} has no memory of its own: {value}")))
}
