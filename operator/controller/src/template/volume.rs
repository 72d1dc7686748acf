//! The volume that a pod's sidecar pulls versions into, and how much of it the sidecar may fill.

use recogem_crds::{Container, PodOverrides, VersionsVolume};
use serde_json::{Value, json};

const EPHEMERAL: &str = "ephemeral-storage";
/// The rest is for the containers' logs, which count towards the same limit, or for a claim's
/// file system.
const USABLE_SHARE: f64 = 0.9;
/// The group of the image's user.
const IMAGE_GROUP: u32 = 65532;

pub(super) fn definition(name: &str, pod: &PodOverrides) -> Value {
    match &pod.volume {
        None => json!({"name": name, "emptyDir": {}}),
        Some(VersionsVolume { size, claim: None }) => {
            json!({"name": name, "emptyDir": {"sizeLimit": size}})
        }
        Some(VersionsVolume { size, claim: Some(claim) }) => {
            let mut spec = json!({
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": size}},
            });
            if let Some(class) = &claim.storage_class_name {
                spec["storageClassName"] = json!(class);
            }
            json!({"name": name, "ephemeral": {"volumeClaimTemplate": {"spec": spec}}})
        }
    }
}

/// The group that must own the volume. A new disk belongs to root, and anyone may write to an
/// `emptyDir`.
pub(super) fn fs_group(pod: &PodOverrides) -> Option<u32> {
    Some(pod.volume.as_ref()?.claim.as_ref()?.fs_group.unwrap_or(IMAGE_GROUP))
}

/// Has the sidecar ask for an `emptyDir`'s size, so that the scheduler finds a node with room, and
/// no platform's default limit applies. Figures that the author gave are left as they are.
pub(super) fn reserve(sidecar: &mut Value, pod: &PodOverrides) {
    let Some(VersionsVolume { size, claim: None }) = &pod.volume else { return };
    if ["requests", "limits"].iter().any(|kind| ephemeral(pod, kind).next().is_some()) {
        return;
    }
    for kind in ["requests", "limits"] {
        let amounts = &mut sidecar["resources"][kind];
        // Anything else is the author's mistake, which the API server reports.
        if amounts.is_object() || amounts.is_null() {
            amounts[EPHEMERAL] = json!(size);
        }
    }
}

/// The variable that tells the sidecar how many bytes the volume may hold before the kubelet
/// evicts the pod, or the claim is full.
pub(super) fn limit_variable(pod: &PodOverrides) -> Value {
    let name = "RECOGEM_VOLUME_LIMIT";
    let size = pod.volume.as_ref().and_then(|volume| bytes(&volume.size));
    // The kubelet adds up the limits of those containers that have one.
    let pod_limit = ephemeral(pod, "limits").reduce(|sum, limit| sum + limit);
    let on_claim = pod.volume.as_ref().is_some_and(|volume| volume.claim.is_some());
    match size.into_iter().chain(pod_limit.filter(|_| !on_claim)).reduce(f64::min) {
        Some(limit) => {
            json!({"name": name, "value": ((limit * USABLE_SHARE).round() as u64).to_string()})
        }
        // A LimitRange or GKE Autopilot may add a limit that only the pod sees. With no limit, the
        // kubelet gives what the node can allocate.
        None => {
            let field = json!({"resource": format!("limits.{EPHEMERAL}")});
            json!({"name": name, "valueFrom": {"resourceFieldRef": field}})
        }
    }
}

/// Each container's `requests` or `limits` of ephemeral storage, in bytes.
fn ephemeral(pod: &PodOverrides, kind: &str) -> impl Iterator<Item = f64> {
    let amount = move |container: &Container| {
        let quantity = container.resources.as_ref()?.0.get(kind)?.get(EPHEMERAL)?;
        quantity.as_f64().or_else(|| bytes(quantity.as_str()?))
    };
    pod.server.iter().chain(&pod.sidecar).filter_map(amount)
}

/// Reads a Kubernetes quantity, such as `1.5Gi`, `500M` or `1e9`.
fn bytes(quantity: &str) -> Option<f64> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let suffix = &quantity[number.len()..];
    let power = |suffixes: [&str; 6]| Some(suffixes.iter().position(|s| *s == suffix)? as i32 + 1);
    let binary = power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|n| 1024f64.powi(n));
    let decimal = power(["k", "M", "G", "T", "P", "E"]).map(|n| 1000f64.powi(n));
    let unit = match suffix {
        "" => 1.0,
        "m" => 1e-3,
        _ => binary.or(decimal)?,
    };
    Some(number.parse::<f64>().ok()? * unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_quantity_is_read() {
        let forms = ["1.5Ki", "2Gi", "500M", "1E", "1e3", "12", "2000m", "1GB", "Gi"];
        let read = [1536.0, 2147483648.0, 5e8, 1e18, 1e3, 12.0, 2.0].map(Some);
        assert_eq!(forms.map(bytes)[..], [&read[..], &[None, None]].concat());
    }

    #[test]
    fn the_limit_is_nine_tenths_of_the_tightest_bound() {
        let limited = |limit: Value| json!({"resources": {"limits": {EPHEMERAL: limit}}});
        for (pod, limit) in [
            (json!({"volume": {"size": "1k"}}), "900"),
            (json!({"server": limited(json!("2k"))}), "1800"),
            (json!({"server": limited(json!("2k")), "sidecar": limited(json!(1000))}), "2700"),
            (json!({"volume": {"size": "5k"}, "sidecar": limited(json!("2k"))}), "1800"),
            (json!({"volume": {"size": "5k", "claim": {}}, "sidecar": limited(json!(1))}), "4500"),
        ] {
            assert_eq!(limit_variable(&serde_json::from_value(pod).unwrap())["value"], limit);
        }
    }

    /// The sidecar does not start with a limit that is not a `u64`.
    #[test]
    fn any_size_gives_a_limit_that_the_sidecar_can_read() {
        let words = ["", "-", ".", "e", "E", "Ei", "999", "e999", "é"];
        let sizes = recogem_damage::damaged(b"1.5Gi", &words, 2).take(2000);
        for size in sizes.flat_map(String::from_utf8) {
            let pod = serde_json::from_value(json!({"volume": {"size": size}})).unwrap();
            let variable = limit_variable(&pod);
            match variable["value"].as_str() {
                Some(limit) => assert!(limit.parse::<u64>().is_ok(), "{size} gives {limit}"),
                None => assert!(variable["valueFrom"].is_object()),
            }
        }
    }
}
