//! `recogem inspect`: a version's contract and step shapes, or how it differs from another.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::HumanBytes;
use recogem_contract::{FieldKind, Flow, Message, Parts, Plan, Policy};
use recogem_engine::{Error, context_cache::Match};
use recogem_engine_cpu::{Cpu, cached, optimize};
use recogem_engine_cuda::{CatalogSize, Footprint, Target};
use recogem_store::Reference;
use recogem_version::{CatalogEntry, Outline};
use serde_json::{Map, json};

use crate::plural::counted;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    version: crate::store::VersionArgs,
    /// Shows only what has changed since this version.
    #[arg(long, value_name = "NAME")]
    against: Option<String>,
    /// Prints manifest, policy, contract and graph, or the changes, as JSON.
    #[arg(long)]
    json: bool,
}

#[tokio::main]
pub async fn run(args: Args) -> Result<()> {
    let (store, reference) = args.version.open()?;
    let located = store.locate(&reference).await?;
    if located.catalog.is_some() {
        let (served, name) = (crate::store::describe(&located), &located.version.name);
        eprintln!("note: the channel serves {served}; this shows {name} with its own catalog");
    }
    let outline = store.outline(located.version.digest).await?;
    let mut out = crate::output::stdout();
    if let Some(old) = args.against {
        let old = store.resolve(&Reference::version(&old)).await?;
        let changes = outline.changes_since(&store.outline(old.digest).await?);
        if args.json {
            return Ok(writeln!(out, "{:#}", json!(changes))?);
        }
        for change in changes {
            writeln!(out, "{:10}{}", change.part, change.what)?;
        }
        return Ok(());
    }
    let Outline { digest, manifest, graph, policy, plan } = &outline;
    let engines = store.engines(manifest.contract.digest).await?;
    if args.json {
        let all = json!({
            "digest": digest, "manifest": manifest, "policy": policy, "contract": plan.contract,
            "graph": graph, "engines": engines,
        });
        return Ok(writeln!(out, "{all:#}")?);
    }
    let footprint = footprint(&outline);
    summary(&mut out, &outline, &footprint, &engines)?;
    contexts(&mut out, &outline.plan, footprint.ok())?;
    Ok(plan.contract.flows.iter().try_for_each(|flow| steps(&mut out, flow))?)
}

fn footprint(Outline { manifest, plan, .. }: &Outline) -> Result<Footprint, Error> {
    let catalog = &manifest.catalog;
    let filterable =
        recogem_runtime::needs_masks(!catalog.columns.kept.is_empty(), catalog.available);
    let size = CatalogSize { edges: catalog.edges(), items: catalog.available, filterable };
    recogem_engine_cuda::footprint(plan, &size, Target::HOPPER)
}

fn summary(
    out: &mut impl Write,
    outline: &Outline,
    footprint: &Result<Footprint, Error>,
    engines: &[String],
) -> io::Result<()> {
    let (manifest, contract) = (&outline.manifest, &outline.plan.contract);
    let (tensors, catalog) = (&manifest.weights, &manifest.catalog);
    let parameters: u64 = tensors.values().map(|t| t.blob.size / t.dtype.size() as u64).sum();
    let codes: Vec<_> = contract.levels.iter().map(|level| level.codes.to_string()).collect();
    writeln!(out, "version    {}", manifest.name)?;
    writeln!(out, "digest     {}", outline.digest)?;
    writeln!(out, "contract   {}", manifest.contract.digest)?;
    writeln!(out, "size       {}", HumanBytes(manifest.size()))?;
    writeln!(out, "weights    {parameters} parameters in {} tensors", tensors.len())?;
    self::catalog(out, 11, catalog)?;
    writeln!(out, "codes      {}", codes.join(" x "))?;
    if let Some(label) = manifest.sid_space.as_ref().or(catalog.sid_space.as_ref()) {
        writeln!(out, "sid space  {label:?}")?;
    }
    for input in &contract.inputs {
        let fields = input.fields.iter().map(|field| match field.kind {
            FieldKind::Ids { vocab } => format!("{} (IDs below {vocab})", field.name),
            FieldKind::Sid => format!("{} (SID)", field.name),
            FieldKind::Dense { width } => format!("{} ({width} numbers)", field.name),
        });
        let fields = fields.collect::<Vec<_>>().join(", ");
        let least = if input.min_len == 0 { "up".into() } else { input.min_len.to_string() };
        writeln!(out, "input      {}: {least} to {} of {fields}", input.name, input.max_len)?;
    }
    prompts(out, &outline.policy)?;
    writeln!(out, "max batch  {}", contract.max_batch)?;
    match *footprint {
        Ok(all @ Footprint { weights, catalog, arena, .. }) => {
            let [all, weights, catalog, arena] =
                [all.total(), weights, catalog, arena].map(|bytes| HumanBytes(bytes as u64));
            writeln!(
                out,
                "on sm_90   {all}: {weights} of weights, {catalog} of catalog, {arena} to work in"
            )?;
        }
        Err(ref why) => writeln!(out, "on sm_90   {why}")?,
    }
    writeln!(
        out,
        "engines    {}",
        if engines.is_empty() { "none".into() } else { engines.join(", ") }
    )
}

/// How many of the longest contexts fit the cache of a CPU, and that of a card.
fn contexts(out: &mut impl Write, plan: &Plan, footprint: Option<Footprint>) -> Result<()> {
    const H100_BYTES: usize = 80 << 30;
    let Some(on_cpu) = cached(&optimize(plan)) else {
        return Ok(writeln!(out, "contexts   not cached, since they cost little to compute")?);
    };
    let (limit, tokens) = (crate::device::context_cache()?, plan.contract.max_context());
    let on_card = footprint.and_then(|footprint| {
        let bytes = footprint.context_cache(plan, H100_BYTES, limit) as u64;
        Some((footprint.cached?, bytes, "an 80 GB H100's"))
    });
    let on_cpu = (on_cpu, limit.unwrap_or(Cpu::CONTEXT_CACHE), "a CPU's");
    for (cached, bytes, whose) in [on_cpu].into_iter().chain(on_card) {
        let (fit, bytes) = (bytes / cached.bytes(tokens).max(1) as u64, HumanBytes(bytes));
        let by = if cached.by == Match::Prefix { "by prefix" } else { "whole" };
        writeln!(
            out,
            "contexts   {fit} of {tokens} tokens fit {whose} cache of {bytes}, matched {by}"
        )?;
    }
    Ok(())
}

/// The slots, the top level's prompt, and those of the profiles that have their own.
fn prompts(out: &mut impl Write, policy: &Policy) -> io::Result<()> {
    for (name, slot) in &policy.slots {
        let choices = slot.options().values.map(|values| format!(" of {:?}", values.keys()));
        writeln!(out, "slot       {name}: {}{}", slot.kind(), choices.unwrap_or_default())?;
    }
    for (name, own) in policy.resolved() {
        let of = match name {
            Flow::DEFAULT => String::new(),
            _ if (&own.prompt, &own.messages) == (&policy.prompt, &policy.messages) => continue,
            _ => format!(" in profile {name}"),
        };
        if let Some(prompt) = &own.prompt {
            writeln!(out, "prompt     {prompt:?}{of}")?;
        }
        for Message { role, content } in own.messages.iter().flatten() {
            writeln!(out, "message    {}: {content:?}{of}", role.escape_debug())?;
        }
    }
    Ok(())
}

/// A catalog's size, the columns that it keeps, and those that it could not. Labels are `width` wide.
pub fn catalog(out: &mut impl Write, width: usize, catalog: &CatalogEntry) -> io::Result<()> {
    let (items, available) = (counted(catalog.items, "item"), catalog.available);
    writeln!(out, "{:width$}{items}, {available} available", "catalog")?;
    for column in &catalog.columns.kept {
        let label = if column.private { "private" } else { "column" };
        write!(out, "{label:width$}{}: {}", column.name, column.explained())?;
        // Updates may have brought values that the count lacks.
        if catalog.updates.is_empty() {
            write!(out, ", {} distinct", column.values)?;
        }
        if !column.format.is_empty() {
            write!(out, ", declared as {}", column.format)?;
        }
        writeln!(out)?;
    }
    let mut left_out = catalog.columns.left_out.iter();
    left_out.try_for_each(|(name, why)| writeln!(out, "{:width$}{name}: {why}", "left out"))
}

fn steps(out: &mut impl Write, flow: &Flow) -> io::Result<()> {
    let lower = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    let Flow { name, top_k, softmax, constrain, .. } = flow;
    let softmax = lower(softmax);
    writeln!(out, "\nflow {name}: top_k {top_k}, softmax {softmax}, constrain {constrain}")?;
    let rules = [
        ("filter", flow.filter.as_ref().map(|filter| json!(filter).to_string())),
        ("boost", flow.boost.as_ref().map(|boost| ordered(&boost.column, boost.lowest))),
        ("shared by", flow.shared.by.as_ref().map(|by| ordered(by, flow.shared.lowest))),
        ("shared max", flow.shared.max.map(|most| most.to_string())),
        ("excludes", flow.exclude_history.then(|| "the history".into())),
        ("fallback", flow.fallback.clone()),
    ];
    for (label, rule) in rules {
        rule.map_or(Ok(()), |rule| writeln!(out, "{label:11}{rule}"))?;
    }
    writeln!(out, "step   rows  prefix   logits  candidates   kept  precision  parts")?;
    for (i, step) in flow.steps.iter().enumerate() {
        let recogem_contract::Step { rows, prefix, logits, candidates, survivors, .. } = step;
        let precision = lower(&step.precision);
        let shape = format!("{i:4} {rows:6} {prefix:7} {logits:8} {candidates:11} {survivors:6}");
        writeln!(out, "{}", format!("{shape}  {precision:9}  {}", parts(&step.parts)).trim_end())?;
    }
    Ok(())
}

fn ordered(column: &str, lowest: bool) -> String {
    format!("{column}, {} first", if lowest { "lowest" } else { "highest" })
}

/// The parts that a step uses, by their keys in a policy.
fn parts(parts: &Parts) -> String {
    let key = |field| match field {
        "weight" => "level_weight",
        "children" => "max_children",
        "mass" => "top_p",
        other => other,
    };
    // Through text, so that a value has the digits of an f32.
    let fields =
        |parts| serde_json::from_str::<Map<_, _>>(&serde_json::to_string(parts).ok()?).ok();
    let plain = Parts::default();
    let [used, plain] = [parts, &plain].map(|parts| fields(parts).unwrap_or_default());
    let used = used.iter().filter(|&(field, value)| plain.get(field) != Some(value));
    used.map(|(field, value)| format!("{} {value}", key(field))).collect::<Vec<_>>().join(", ")
}
