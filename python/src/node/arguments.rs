//! Keys, addresses and the like, as Python writes them.

use std::net::{SocketAddr, ToSocketAddrs};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorverbs::DType;

use crate::error::{Error, Result};

/// A name, or a step and a name.
pub struct Key(pub tensorverbs::Key);

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(key: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        (key.extract::<&str>().map(Into::into))
            .or_else(|_| key.extract::<(u64, String)>().map(Into::into))
            .map(Self)
            .map_err(|_| {
                let key = &*key;
                PyTypeError::new_err(format!(
                    "a key is a name, or a tuple of a step from 0 and a name, not {key:?}"
                ))
            })
    }
}

/// `"host:port"`, or a host and a port.
pub struct Address(String);

impl FromPyObject<'_, '_> for Address {
    type Error = PyErr;

    fn extract(address: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = address.extract::<&str>() {
            return Ok(Self(text.trim().into()));
        }
        let (host, port) = address.extract::<(String, u16)>().map_err(|_| {
            let address = &*address;
            PyTypeError::new_err(format!(
                "an address is \"host:port\", or a tuple of a host and a port, not {address:?}"
            ))
        })?;
        Ok(Self(match host.trim().trim_matches(['[', ']']) {
            host if host.contains(':') => format!("[{host}]:{port}"),
            host => format!("{host}:{port}"),
        }))
    }
}

impl Address {
    pub fn text(&self) -> &str {
        &self.0
    }

    /// A name stands for its first IPv4 address, if it has one. Looking it up blocks.
    pub fn resolve(&self, setting: &str) -> Result<SocketAddr> {
        let refuse = |cause: String| {
            let text = &self.0;
            Error::Own(
                "SettingError",
                format!("{setting} is {text:?}, but must be a host and a port: {cause}"),
            )
        };
        let found = self.0.to_socket_addrs();
        let found = found.map_err(|cause| refuse(cause.to_string()))?;
        (found.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| refuse("it has no address".into()))
    }
}

/// An address, or whether to listen where the variables say.
pub enum Listen {
    Whether(bool),
    At(Address),
}

impl FromPyObject<'_, '_> for Listen {
    type Error = PyErr;

    fn extract(listen: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        (listen.extract().map(Self::Whether)).or_else(|_| listen.extract().map(Self::At))
    }
}

pub fn dtype_named(name: &str) -> Result<DType> {
    let known = DType::ALL.iter().find(|it| it.name() == name);
    known.copied().ok_or_else(|| {
        let names = Vec::from_iter(DType::ALL.iter().map(|it| it.name())).join(", ");
        Error::argument(format!("the dtype is {name:?}, but must be one of {names}"))
    })
}
