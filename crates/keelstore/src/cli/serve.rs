//! `keelstore serve`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::cluster::options::NodeOptions;
use crate::server;
use crate::server::options::ServerOptions;

#[derive(Args)]
#[command(
    after_help = "KEELSTORE_ADMIN_PASSWORD creates the user admin, and turns authentication on."
)]
pub struct Serve {
    /// The folder that holds everything stored; for a cluster's node, only its cache
    #[arg(long, env = "KEELSTORE_DATA", value_name = "DIR", default_value = "./keelstore-data")]
    data: PathBuf,
    #[command(flatten)]
    options: ServerOptions,
    #[command(flatten)]
    node: Option<NodeOptions>,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        server::run(&self.data, &self.options, self.node.as_ref(), None, async |_, _| Ok(()))
    }
}
