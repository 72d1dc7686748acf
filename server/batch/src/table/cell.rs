//! A value of an Arrow array, as JSON.

use arrow_array::{
    Array, ArrayRef, OffsetSizeTrait, cast::AsArray, downcast_dictionary_array,
    downcast_integer_array, types::*,
};
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use serde::{Serialize, Serializer, ser::Error};

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    array: &'a dyn Array,
    row: usize,
}

/// The first type within `of` that a cell cannot have.
pub(super) fn unreadable(of: &DataType) -> Option<&DataType> {
    use DataType::*;
    match of {
        Null | Boolean | Utf8 | LargeUtf8 | Utf8View | Decimal128(..) => None,
        _ if of.is_integer() || of.is_floating() => None,
        List(inner) | LargeList(inner) | FixedSizeList(inner, _) | Map(inner, _) => {
            unreadable(inner.data_type())
        }
        Struct(fields) => fields.iter().find_map(|field| unreadable(field.data_type())),
        Dictionary(_, values) => unreadable(values),
        _ => Some(of),
    }
}

impl<'a> Cell<'a> {
    pub fn new(array: &'a dyn Array, row: usize) -> Self {
        if !matches!(array.data_type(), DataType::Dictionary(..)) || array.is_null(row) {
            return Self { array, row };
        }
        downcast_dictionary_array! {
            array => Self::new(array.values(), array.keys().value(row).as_usize()),
            _ => unreachable!("it is a dictionary"),
        }
    }

    fn is_null(self) -> bool {
        self.array.is_null(self.row) || self.array.data_type().is_null()
    }

    /// Whether it holds nothing. A column of structs has every field that any of its rows has, with
    /// null where a row lacks it.
    pub fn is_absent(self) -> bool {
        let all_absent =
            |fields: &[ArrayRef]| fields.iter().all(|field| Cell::new(field, self.row).is_absent());
        self.is_null() || self.array.as_struct_opt().is_some_and(|all| all_absent(all.columns()))
    }

    pub fn text(self) -> Option<&'a str> {
        match self.array.data_type() {
            DataType::Utf8 => Some(self.array.as_string::<i32>().value(self.row)),
            DataType::LargeUtf8 => Some(self.array.as_string::<i64>().value(self.row)),
            DataType::Utf8View => Some(self.array.as_string_view().value(self.row)),
            _ => None,
        }
    }

    fn list<O: OffsetSizeTrait, S: Serializer>(self, to: S) -> Result<S::Ok, S::Error> {
        let list = self.array.as_list::<O>();
        let [start, end] = [0, 1].map(|next| list.value_offsets()[self.row + next].as_usize());
        to.collect_seq((start..end).map(|row| Cell::new(list.values(), row)))
    }
}

impl Serialize for Cell<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let Self { array, row } = *self;
        if self.is_null() {
            return to.serialize_none();
        } else if let Some(text) = self.text() {
            return to.serialize_str(text);
        }
        match array.data_type() {
            DataType::Boolean => to.serialize_bool(array.as_boolean().value(row)),
            DataType::Float16 => {
                let value = array.as_primitive::<Float16Type>().value(row);
                float(value.to_f32(), 11, to)
            }
            DataType::Float32 => float(array.as_primitive::<Float32Type>().value(row), 24, to),
            DataType::Float64 => float(array.as_primitive::<Float64Type>().value(row), 53, to),
            DataType::Decimal128(_, scale) => {
                decimal(array.as_primitive::<Decimal128Type>().value(row), *scale, to)
            }
            DataType::List(_) => self.list::<i32, S>(to),
            DataType::LargeList(_) => self.list::<i64, S>(to),
            DataType::FixedSizeList(..) => {
                let values = array.as_fixed_size_list().value(row);
                to.collect_seq((0..values.len()).map(|row| Cell::new(&values, row)))
            }
            DataType::Struct(fields) => {
                let cells = array.as_struct().columns().iter().map(|field| Cell::new(field, row));
                let entries = fields.iter().map(|field| field.name()).zip(cells);
                to.collect_map(entries.filter(|(_, cell)| !cell.is_absent()))
            }
            DataType::Map(..) => {
                let map = array.as_map();
                let rows = map.value_offsets()[row] as usize..map.value_offsets()[row + 1] as usize;
                let entries =
                    rows.map(|row| (Cell::new(map.keys(), row), Cell::new(map.values(), row)));
                to.collect_map(entries.filter(|(_, cell)| !cell.is_absent()))
            }
            _ => downcast_integer_array! {
                array => array.value(row).serialize(to),
                other => Err(S::Error::custom(format!("the type {other} cannot be read"))),
            },
        }
    }
}

/// Warehouses export their integers as decimals, often with zeros after the point. Such an ID is
/// divided as an integer, since a float would round it.
fn decimal<S: Serializer>(digits: i128, scale: i8, to: S) -> Result<S::Ok, S::Error> {
    match u32::try_from(scale).ok().and_then(|scale| 10i128.checked_pow(scale)) {
        Some(one) if digits % one == 0 => to.serialize_i128(digits / one),
        _ => float(digits as f64 / 10f64.powi(scale.into()), 53, to),
    }
}

/// pandas turns a column of integers into floats once it has a null. So a whole number is written as
/// an integer, unless it is too large for the float's `bits` of mantissa to have kept it exactly.
fn float<F, S>(value: F, bits: i32, to: S) -> Result<S::Ok, S::Error>
where
    F: Copy + Into<f64> + Serialize,
    S: Serializer,
{
    match value.into() {
        wide if !wide.is_finite() => Err(S::Error::custom("a number is not finite")),
        wide if wide.fract() == 0.0 && wide.abs() < 2f64.powi(bits) => {
            to.serialize_i64(wide as i64)
        }
        _ => value.serialize(to),
    }
}
