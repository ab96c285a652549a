//! A communicator's settings, from an `ncclConfig_t` and the environment.

use std::ffi::{CStr, c_char, c_int};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::types::variable;

const MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;
/// NCCL itself waits for ever, so programs let a rank wait while another saves a checkpoint.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const DEFAULT_STOP_DELAY: Duration = Duration::from_secs(10);

/// The start of `ncclConfig_t`, to which each release of NCCL appends. The fields after these only
/// tune NVIDIA's implementation.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RawConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    comm_name: *const c_char,
}

impl RawConfig {
    const DEFAULT: Self = Self {
        size: 0,
        magic: MAGIC,
        version: 0,
        blocking: UNSET,
        cluster_size: UNSET,
        min_ctas: UNSET,
        max_ctas: UNSET,
        net_name: std::ptr::null(),
        split_share: UNSET,
        traffic_class: UNSET,
        comm_name: std::ptr::null(),
    };

    /// Copies the fields that the caller's release of the struct has.
    ///
    /// # Safety
    /// `given` points to an `ncclConfig_t` of any release.
    unsafe fn read(given: *const Self) -> Result<Self> {
        let mut config = Self::DEFAULT;
        // SAFETY: every release begins with these two fields, and has as many bytes as `size` says.
        unsafe {
            if (*given).magic != MAGIC {
                return Err(Error::argument("config was not set by NCCL_CONFIG_INITIALIZER"));
            }
            let bytes = (*given).size.min(size_of::<Self>());
            given.cast::<u8>().copy_to_nonoverlapping((&raw mut config).cast(), bytes);
        }
        if config.version < 22_600 {
            config.traffic_class = UNSET; // these bytes were padding
        }
        Ok(config)
    }
}

#[derive(Clone)]
pub struct Config {
    pub is_blocking: bool,
    /// The bounds of the SM budget.
    pub min_sms: usize,
    pub max_sms: usize,
    pub name: Option<String>,
    pub timeout: Duration,
    /// How long a failed operation holds its stream, for the caller to abort the communicator.
    pub stop_delay: Duration,
}

impl Config {
    /// # Safety
    /// `given` is null, or points to an `ncclConfig_t` with valid strings.
    pub unsafe fn new(given: *const RawConfig) -> Result<Self> {
        let raw = match given.is_null() {
            true => RawConfig::DEFAULT,
            // SAFETY: the caller's contract.
            false => unsafe { RawConfig::read(given) }?,
        };
        if !raw.net_name.is_null() {
            return Err(Error::usage(
                "config.netName is not supported: routes are chosen by trial",
            ));
        }
        if raw.traffic_class >= 0 {
            return Err(Error::usage("config.trafficClass is not supported: set NCCL_IB_TC"));
        }
        let blocking = setting("NCCL_COMM_BLOCKING", ("blocking", raw.blocking), (0, 1))?;
        let min_sms = setting("NCCL_MIN_CTAS", ("minCTAs", raw.min_ctas), (1, c_int::MAX))?;
        let max_sms = setting("NCCL_MAX_CTAS", ("maxCTAs", raw.max_ctas), (1, c_int::MAX))?;
        let (min_sms, max_sms) = (min_sms.unwrap_or(1), max_sms.unwrap_or(usize::MAX));
        if min_sms > max_sms {
            return Err(Error::argument(format!("minCTAs is {min_sms}, above maxCTAs, {max_sms}")));
        }
        // SAFETY: the caller's contract.
        let name = (!raw.comm_name.is_null()).then(|| unsafe { CStr::from_ptr(raw.comm_name) });
        Ok(Self {
            is_blocking: blocking != Some(0),
            min_sms,
            max_sms,
            name: name.map(|name| name.to_string_lossy().into_owned()),
            timeout: seconds("EBUF_NCCL_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT),
            stop_delay: seconds("EBUF_NCCL_STOP_DELAY")?.unwrap_or(DEFAULT_STOP_DELAY),
        })
    }
}

/// A field's value, or that of the variable which overrides it.
fn setting(
    name: &str,
    (field, value): (&str, c_int),
    (least, most): (c_int, c_int),
) -> Result<Option<usize>> {
    let (source, text) = match variable(name) {
        Some(text) => (name.into(), text),
        None if value == UNSET => return Ok(None),
        None => (format!("config.{field}"), value.to_string()),
    };
    match text.parse::<c_int>() {
        Ok(number) if (least..=most).contains(&number) => Ok(Some(number as usize)),
        _ => Err(Error::argument(format!("{source} must be from {least} to {most}, not {text}"))),
    }
}

fn seconds(name: &str) -> Result<Option<Duration>> {
    let read = |text: String| {
        let time = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
        time.filter(|time| !time.is_zero()).ok_or_else(|| {
            Error::argument(format!("{name} must be a positive number of seconds, not {text:?}"))
        })
    };
    variable(name).map(read).transpose()
}
