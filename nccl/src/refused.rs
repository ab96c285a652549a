//! The rest of the symbols of NCCL 2.32. They exist so that a program which links to them starts.
//!
//! In C's calling convention a function may ignore its arguments, so none is declared.

use std::ffi::c_int;

use crate::error::{Code, Error, guard};

const DEVICE_API: &str = "NCCL's device API is not supported";

/// `ncclTeam_t`.
#[repr(C)]
struct Team([c_int; 3]);

/// Exports functions that report `reason`. `result` turns that error's code into what they return.
macro_rules! refuse {
    ($reason:expr, $result:expr => $type:ty: $($function:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function() -> $type {
            let result: fn(Code) -> $type = $result;
            result(guard(stringify!($function), || Err(Error::usage($reason))))
        }
    )*};
    ($reason:expr, $($function:ident)*) => {
        refuse!($reason, |code| code => Code: $($function)*);
    };
}

refuse! { DEVICE_API,
    ncclDevCommCreate ncclDevCommDestroy ncclCommQueryProperties ncclWinGetUserPtr
    ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
    ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo
    ncclGetPeerDeviceLeInfo ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
    ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement
}
refuse! { DEVICE_API, |_| Team([0; 3]) => Team:
    ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem
}
refuse! { DEVICE_API, |_| -1 => c_int:
    ncclTeamRankToLsa ncclTeamRankToWorld ncclLLA2ACalcSlots
}
refuse! { "one-sided calls are not supported: use ncclSend and ncclRecv",
    ncclPutSignal ncclSignal ncclWaitSignal
}
refuse! { "growing a communicator is not supported: make a new one",
    ncclCommGetUniqueId ncclCommGrow
}
refuse! { "suspending a communicator is not supported",
    ncclCommSuspend ncclCommResume ncclCommMemStats
}
refuse! { "a config for one collective is not supported: use the call without one",
    ncclAllGatherConfig ncclAllReduceConfig ncclAlltoAllConfig ncclBroadcastConfig ncclGatherConfig
    ncclReduceConfig ncclReduceScatterConfig ncclScatterConfig
}
refuse! { "encryption is not supported",
    ncclSetEncryption
}
refuse! { "NCCL's parameters are not supported",
    ncclParamBind ncclParamDumpAll ncclParamGet ncclParamGetAllParameterKeys ncclParamGetParameter
    ncclParamGetStr ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64 ncclParamGetU8
    ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
}
refuse! { "the log's variables are read only once",
    ncclResetDebugInit ncclResetDebugInitInternal
}
