//! Element types.

use std::fmt;

/// A type that tensors can hold. Every bit pattern is a value of it.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// This type's [`DType`].
    const DTYPE: DType;
}

/// A truth value as tensors hold it: a byte, which is true unless it is 0.
#[derive(Clone, Copy, Debug, Default, Eq)]
#[repr(transparent)]
pub struct Bool(pub u8);

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        bool::from(*self) == bool::from(*other)
    }
}

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! dtypes {
    ($($variant:ident = $name:literal, $type:ty;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes of one element. Narrower values travel packed, as `U8`.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

impl DType {
    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        use DType::*;
        matches!(self, F16 | BF16 | F32 | F64 | F8E4M3 | F8E5M2)
    }
}

dtypes! {
    F16 = "f16", half::f16;
    BF16 = "bf16", half::bf16;
    F32 = "f32", f32;
    F64 = "f64", f64;
    I32 = "i32", i32;
    I64 = "i64", i64;
    I8 = "i8", i8;
    I16 = "i16", i16;
    U8 = "u8", u8;
    U16 = "u16", u16;
    U32 = "u32", u32;
    U64 = "u64", u64;
    F8E4M3 = "f8e4m3", float8::F8E4M3;
    F8E5M2 = "f8e5m2", float8::F8E5M2;
    Bool = "bool", self::Bool;
}
