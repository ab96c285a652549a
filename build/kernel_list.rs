//! Translates the list of kernels in `src/protocol/kernels.rs` into a C++ macro.

use std::fs;

use syn::parse::ParseStream;
use syn::{Ident, Item, LitInt, LitStr, Token};

use crate::Result;

/// Each type's suffix in a symbol, and its C++ name. `MODEL_TYPES` are the first three.
const TYPES: [(&str, &str); 6] = [
    ("f16", "F16"),
    ("bf16", "BF16"),
    ("f32", "float"),
    ("f64", "double"),
    ("i32", "int32_t"),
    ("i64", "int64_t"),
];

pub fn generate() -> Result<String> {
    let file = syn::parse_file(&fs::read_to_string("src/protocol/kernels.rs")?)?;
    let list = file.items.iter().find_map(|item| match item {
        Item::Macro(item) if item.mac.path.is_ident("kernels") => Some(&item.mac),
        _ => None,
    });
    let lines = list.ok_or("there is no list of kernels")?.parse_body_with(lines)?;
    Ok(format!(
        "// KERNEL(name, arguments, most threads of a block, function)\n\
         #define EBUF_KERNELS(KERNEL) \\\n{}\n",
        lines.join(" \\\n")
    ))
}

/// Parses the body of `kernels!`, and gives a `KERNEL(...)` line for each symbol.
fn lines(input: ParseStream<'_>) -> syn::Result<Vec<String>> {
    let mut lines = Vec::new();
    while !input.is_empty() {
        while input.parse::<Option<Token![-]>>()?.is_some() {}
        input.parse::<Ident>()?;
        let mut types: &[_] = &[];
        if input.peek(syn::token::Paren) {
            let name;
            syn::parenthesized!(name in input);
            types = if name.parse::<Ident>()? == "MODEL_TYPES" { &TYPES[..3] } else { &TYPES };
        }
        let (_, symbol): (Token![:], LitStr) = (input.parse()?, input.parse()?);
        let (_, args): (Token![,], Ident) = (input.parse()?, input.parse()?);
        let (_, threads): (Token![,], LitInt) = (input.parse()?, input.parse()?);
        let (_, function): (Token![,], LitStr) = (input.parse()?, input.parse()?);
        input.parse::<Token![;]>()?;

        let (symbol, function) = (symbol.value(), function.value());
        let line = |symbol: &str, function: &str| {
            format!("  KERNEL({symbol}, {args}, {threads}, {function})")
        };
        if types.is_empty() {
            lines.push(line(&symbol, &function));
        }
        for (suffix, cpp) in types {
            lines.push(line(
                &format!("{symbol}_{suffix}"),
                &function.replace("<T>", &format!("<{cpp}>")),
            ));
        }
    }
    Ok(lines)
}
