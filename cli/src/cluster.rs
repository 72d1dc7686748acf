//! Finds the Kubernetes cluster that a command talks to.

use anyhow::{Context, Result};
use kube::{Config, config::KubeConfigOptions};

/// A context of the kubeconfig. The default is the current one, or else this pod's own cluster.
pub async fn config(context: Option<String>) -> Result<Config> {
    if context.is_none() {
        return Config::infer().await.context("cannot find a cluster");
    }
    Ok(Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await?)
}
