//! Tests of the header's codec, on valid, corrupt and oversized input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::array::Array;
use super::codec::{Header, PREAMBLE_BYTES, encode, header_bytes};
use super::limits::Limits;
use super::value::{Dict, Object, Value};
use crate::base::{ErrorKind, Result};
use crate::device::Host;

fn dicts() -> impl Strategy<Value = Dict<Host>> {
    let array = (vec(0..4usize, 0..4), any::<bool>()).prop_map(|(shape, on_host)| {
        let values = vec![0i16; shape.iter().product()];
        let array =
            if on_host { Array::host(values, &shape) } else { Array::device(values, &shape) };
        Value::from(array.unwrap())
    });
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i128>().prop_map(Value::from),
        any::<u64>().prop_map(|bits| f64::from_bits(bits).into()),
        any::<String>().prop_map(Value::from),
        any::<(u8, String)>().prop_map(|pair| Object::new(&pair).unwrap().into()),
        array,
    ];
    let entries = |value| vec((any::<String>(), value), 0..5).prop_map(Dict::from_iter);
    let value = leaf.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..5).prop_map(Value::List),
            entries(inner).prop_map(Value::from)
        ]
    });
    entries(value.boxed())
}

/// Decodes a header as a receiver does, and encodes the result again.
fn decode(bytes: &[u8], limits: Limits) -> Result<Vec<u8>> {
    header_bytes(bytes, limits)?;
    let header = Header::check(bytes, limits)?;
    let arrays = header.tensors()?.into_iter().map(|meta| {
        let (slice, storage) =
            (meta.slice, crate::device::TensorStorage::on_host(meta.len() * meta.dtype.size()));
        let mut array = Array::<Host>::received(meta, storage.unwrap());
        array.set_slice(slice.0, slice.1);
        array
    });
    encode(&header.build(arrays)?, limits, false).map(|(bytes, _)| bytes)
}

fn small() -> Limits {
    Limits::default().max_total_tensor_bytes(1 << 16)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_header_round_trips(dict in dicts()) {
        let (bytes, _) = encode(&dict, small(), false).unwrap();
        prop_assert_eq!(header_bytes(&bytes, small()), Ok(bytes.len()));
        prop_assert_eq!(decode(&bytes, small()), Ok(bytes));
    }

    #[test]
    fn a_truncated_or_extended_header_is_refused(dict in dicts(), position: prop::sample::Index) {
        let (mut bytes, _) = encode(&dict, small(), false).unwrap();
        prop_assert!(decode(&bytes[..position.index(bytes.len())], small()).is_err());
        bytes.push(0);
        prop_assert!(decode(&bytes, small()).is_err());
    }

    #[test]
    fn a_corrupt_header_is_refused_or_round_trips(dict in dicts(), corruptions in vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let (mut bytes, _) = encode(&dict, small(), false).unwrap();
        let body = bytes.len() - PREAMBLE_BYTES;
        corruptions.iter().for_each(|(position, byte)| bytes[PREAMBLE_BYTES + position.index(body)] = *byte);
        match decode(&bytes, small()) {
            Ok(again) => prop_assert_eq!(again, bytes),
            Err(error) => assert!(matches!(error.kind(), ErrorKind::BadMessage { .. } | ErrorKind::OverLimit { .. })),
        }
    }
}

#[test]
fn each_limit_holds_exactly() {
    let inner =
        Value::List(vec![Value::List(vec![Array::host(vec![0f32; 6], &[2, 3]).unwrap().into()])]);
    let dict = Dict::<Host>::from_iter([("a", inner)]);
    let (bytes, _) = encode(&dict, small(), false).unwrap();
    let limits = |less: usize| {
        let base = Limits::default();
        [
            base.max_header_bytes(bytes.len() - PREAMBLE_BYTES - less),
            base.max_total_tensor_bytes(24 - less),
            base.max_values(3 - less),
            base.max_depth(3 - less),
        ]
    };
    assert!(limits(0).into_iter().all(|limits| decode(&bytes, limits).is_ok()));
    for limits in limits(1) {
        for error in
            [decode(&bytes, limits).unwrap_err(), encode(&dict, limits, false).unwrap_err()]
        {
            assert!(matches!(error.kind(), ErrorKind::OverLimit { .. }), "{limits:?}: {error}");
        }
    }
}

#[test]
fn huge_declared_sizes_are_refused_from_a_few_bytes() {
    let start =
        |value: &[u8]| [b"ebufdic1".as_slice(), &[0; 8], &[1, 0, 0, 0], &[0; 4], value].concat();
    let tensor = [[8, 2, 0, 2, 0, 0, 1, 0].as_slice(), &[0xff; 16]].concat();
    let nested = [6, 1, 0, 0, 0].repeat(1_000_000);
    for (value, cause) in [
        (&[6, 255, 255, 255, 255][..], "too soon"),
        (&tensor, "bytes of tensors"),
        (&nested, "levels"),
    ] {
        let message = decode(&start(value), Limits::default()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(header_bytes(&[*b"ebufdic1", [255; 8]].concat(), Limits::default()).is_err());
}
