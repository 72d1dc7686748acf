//! From a plan to stages. This is the last place where values have names to look up.

use std::collections::{BTreeMap, HashMap};

use recogem_contract::{
    self as graph, Contract, Expression, FieldKind, KeysValues, Plan, Rows, Start, Term,
};

use crate::{
    op::{Attention, EmbedColumns, Experts, Ffn, Head, Kv, Linear, Map, Norm, Op, Rotate, ValueId},
    program::{Node, Program, Stage, StageKind, ValueInfo},
    properties::Operator,
};

const CHECKED: &str = "the planner has checked the name";

impl<F: Operator> Program<F> {
    /// The context stage, then a stage for each step of the plan's longest flow.
    pub fn new(plan: &Plan) -> Self {
        let levels = plan.contract.levels.len();
        let steps = (0..).map(|step| match step < levels {
            true => StageKind::Search { step },
            false => StageKind::Score { step },
        });
        let mut program = Self {
            stages: Vec::new(),
            prefills_first_step: false,
            starts_in_context: plan.contract.start == Start::Context,
            values: Vec::new(),
        };
        let mut scope = Scope { contract: &plan.contract, values: HashMap::new() };
        for (kind, subgraph) in
            [(StageKind::Context, &plan.context)].into_iter().chain(steps.zip(&plan.steps))
        {
            let mut nodes = Vec::new();
            for graph::Node { name, op } in &subgraph.nodes {
                let shape = subgraph.shapes[name];
                let op = scope.resolve(op, shape.rows);
                let out = program.add_value(ValueInfo { name: name.clone(), shape });
                scope.values.entry(name).or_default().insert(kind.step(), out);
                nodes.push(Node { out, op });
            }
            let logits = kind.step().and(nodes.last()).map(|head| head.out);
            program.stages.push(Stage { kind, nodes, outputs: logits.into_iter().collect() });
        }
        program.link_context();
        program
    }
}

struct Scope<'a> {
    contract: &'a Contract,
    /// The values of each name so far: one from the context, or one from each of some steps.
    values: HashMap<&'a str, BTreeMap<Option<usize>, ValueId>>,
}

impl Scope<'_> {
    /// The newest value of that name.
    fn value(&self, name: &str) -> ValueId {
        *self.values[name].values().next_back().expect(CHECKED)
    }

    /// `rows` are those of the result.
    fn resolve<F>(&self, op: &graph::Op, rows: Rows) -> Op<F> {
        let value = |name: String| self.value(&name);
        match op.clone() {
            graph::Op::Embed { sequence, parts } => self.embed(self.sequence(&sequence), parts),
            graph::Op::Recency { sequence: _, table } => {
                Op::Position { table, rows, from_end: true }
            }
            graph::Op::Position { table, rows: _, from_end } => {
                Op::Position { table, rows, from_end }
            }
            graph::Op::Constant { weight, rows: _ } => Op::Constant { weight, rows },
            graph::Op::Pool { input, kind } => Op::Pool { input: value(input), kind },
            graph::Op::Repeat { input, rows: _ } => Op::Repeat { input: value(input) },
            graph::Op::Ancestor { input, step } => {
                Op::Ancestor { input: self.values[&input[..]][&Some(step)], step }
            }
            graph::Op::Concat { inputs } => {
                Op::Concat { inputs: inputs.into_iter().map(value).collect() }
            }
            graph::Op::Select { input, columns } => {
                Op::Select { input: value(input), columns: columns.into() }
            }
            graph::Op::Reduce { input, run, kind } => Op::Reduce { input: value(input), run, kind },
            graph::Op::Map { expression } => {
                let mut map = Map::default();
                self.add_term(&mut map, expression);
                Op::Map(map)
            }
            graph::Op::Token { table } => Op::Token { table },
            graph::Op::Join { inputs } => {
                Op::Join { inputs: inputs.into_iter().map(value).collect() }
            }
            graph::Op::Slice { input, start, width } => {
                Op::Slice { input: value(input), start, width }
            }
            graph::Op::Norm { input, weight, eps, bias, centered } => {
                let width = self.contract.weights[&weight][0];
                Op::Norm(Norm { input: value(input), weight, eps, width, bias, centered })
            }
            graph::Op::Linear { input, weights, biases, residual } => {
                let (input, residual) = (value(input), residual.map(value));
                Op::Linear(Linear { input, weights, biases, residual })
            }
            graph::Op::Activate { input, activation } => {
                Op::Activate { input: value(input), activation }
            }
            graph::Op::Ffn {
                input,
                up,
                down,
                activation,
                gated,
                up_biases,
                down_bias,
                residual,
            } => {
                let (input, residual) = (value(input), residual.map(value));
                Op::Ffn(Ffn { input, up, down, activation, gated, up_biases, down_bias, residual })
            }
            graph::Op::Experts {
                input,
                router,
                router_bias,
                routing,
                normalize,
                top_k,
                gate_up,
                down,
                residual,
            } => {
                let (input, residual) = (value(input), residual.map(value));
                Op::Experts(Experts {
                    input,
                    router,
                    router_bias,
                    routing,
                    normalize,
                    top_k,
                    gate_up,
                    down,
                    residual,
                })
            }
            graph::Op::Rotate { input, frequencies } => {
                Op::Rotate(Rotate { input: value(input), frequencies: frequencies.into() })
            }
            graph::Op::Attention {
                query,
                head_dim,
                scale,
                context,
                prefix,
                causal,
                bias,
                window,
                activation,
            } => Op::Attention(Attention {
                query: value(query),
                head_dim,
                scale,
                context: context.and_then(|names| self.keys_values(&names).pop()),
                prefix: prefix.map(|names| self.keys_values(&names)).unwrap_or_default(),
                causal,
                bias,
                window,
                activation,
            }),
            graph::Op::Head { input, weight, scale, bias } => {
                Op::Head(Head { input: value(input), weight, scale, bias })
            }
        }
    }

    /// Returns the index of the expression's result among the formula's terms.
    fn add_term(&self, map: &mut Map, expression: Expression) -> usize {
        let term = match expression {
            Expression::Number(number) => Term::Number(number.to_bits()),
            Expression::Value(name) => Term::Input(index_in(&mut map.inputs, self.value(&name))),
            Expression::Weight(name) => Term::Vector(index_in(&mut map.vectors, name)),
            Expression::Call(function, arguments) => {
                let arguments = arguments.into_iter().map(|argument| self.add_term(map, argument));
                Term::Call(function, arguments.collect())
            }
        };
        map.formula.push(term)
    }

    /// The keys and values of these names, from each stage so far that defines them.
    fn keys_values(&self, KeysValues { keys, values }: &KeysValues) -> Vec<Kv> {
        let pairs = self.values[&keys[..]].values().zip(self.values[&values[..]].values());
        pairs.map(|(&keys, &values)| Kv { keys, values }).collect()
    }

    fn sequence(&self, name: &str) -> usize {
        self.contract.inputs.iter().position(|input| input.name == name).expect(CHECKED)
    }

    fn embed<F>(&self, sequence: usize, parts: Vec<graph::EmbedPart>) -> Op<F> {
        let (input, levels) = (&self.contract.inputs[sequence], self.contract.levels.len());
        let mut columns = Vec::new();
        for graph::EmbedPart { field, tables } in parts {
            match input.locate(&field, levels).expect(CHECKED) {
                (FieldKind::Dense { width }, start) => {
                    columns.push(EmbedColumns::Dense { start, width });
                }
                (FieldKind::Ids { .. } | FieldKind::Sid, first) => {
                    let tables = tables.into_iter().zip(first..);
                    columns.extend(tables.map(|(table, id)| EmbedColumns::Table { table, id }));
                }
            }
        }
        Op::Embed { sequence, columns }
    }
}

/// Adds `item` to the list unless it is there.
fn index_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
