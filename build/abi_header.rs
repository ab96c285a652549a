//! Translates the Rust of `src/protocol/abi/` into a C++ header.

use std::fmt::Write;
use std::fs;

use syn::parse::ParseStream;
use syn::{Attribute, Expr, FnArg, Ident, Item, Lit, Meta, Pat, ReturnType, Stmt, Token, Type};

use crate::Result;

/// The files of `src/protocol/abi/`, in an order in which each needs only those before it.
const FILES: [&str; 7] = ["constants", "flags", "state", "pinned", "args", "words", "batch"];

const PREAMBLE: &str = "#include <stddef.h>
#include <stdint.h>

#ifdef __CUDACC__
#define EBUF_WORD_FN __host__ __device__ __forceinline__ constexpr
#else
#define EBUF_WORD_FN constexpr
#endif

namespace ebuf {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
";

pub fn generate() -> Result<String> {
    let mut out = String::from(PREAMBLE);
    for name in FILES {
        let file = syn::parse_file(&fs::read_to_string(format!("src/protocol/abi/{name}.rs"))?)?;
        write!(out, "\n{}\n", comment(&file.attrs, ""))?;
        file.items.iter().try_for_each(|item| write_item(&mut out, item))?;
    }
    Ok(out + "}  // namespace ebuf\n")
}

fn write_item(out: &mut String, item: &Item) -> Result<()> {
    match item {
        Item::Const(constant) => {
            let (name, value) = (constant_name(&constant.ident), expression(&constant.expr)?);
            let declaration = declare(&constant.ty, &name)?;
            writeln!(out, "{}constexpr {declaration} = {value};", comment(&constant.attrs, ""))?;
        }
        Item::Struct(item) => {
            writeln!(out, "{}struct {} {{", comment(&item.attrs, ""), item.ident)?;
            for field in &item.fields {
                let name = field.ident.as_ref().ok_or("a field needs a name")?.to_string();
                writeln!(out, "{}  {};", comment(&field.attrs, "  "), declare(&field.ty, &name)?)?;
            }
            out.push_str("};\n\n");
        }
        Item::Fn(function) => {
            let ([Stmt::Expr(body, None)], ReturnType::Type(_, result)) =
                (&function.block.stmts[..], &function.sig.output)
            else {
                return Err(format!("{} must be one expression", function.sig.ident).into());
            };
            let parameters: Vec<_> =
                function.sig.inputs.iter().map(parameter).collect::<Result<_>>()?;
            let head = declare(result, &function.sig.ident.to_string())?;
            out.push_str(&comment(&function.attrs, ""));
            writeln!(out, "EBUF_WORD_FN {head}({}) {{", parameters.join(", "))?;
            writeln!(out, "  return {};\n}}\n", expression(body)?)?;
        }
        Item::Macro(item) if item.mac.path.is_ident("bitflags") => {
            out.push_str(&item.mac.parse_body_with(flags)?);
        }
        _ => {}
    }
    Ok(())
}

/// Translates the body of a `bitflags!`. `MoeMode::PEEK` becomes `kMoePeek`.
fn flags(input: ParseStream<'_>) -> syn::Result<String> {
    let mut out = String::new();
    while !input.is_empty() {
        out += &comment(&input.call(Attribute::parse_outer)?, "");
        let _: (Token![pub], Token![struct]) = (input.parse()?, input.parse()?);
        let (name, _, bits): (Ident, Token![:], Ident) =
            (input.parse()?, input.parse()?, input.parse()?);
        out += &format!("using {name} = {bits};\n");
        let prefix = name.to_string().replace("Mode", "");
        let body;
        syn::braced!(body in input);
        while !body.is_empty() {
            out += &comment(&body.call(Attribute::parse_outer)?, "");
            let (_, flag, _): (Token![const], Ident, Token![=]) =
                (body.parse()?, body.parse()?, body.parse()?);
            let (value, _): (syn::LitInt, Token![;]) = (body.parse()?, body.parse()?);
            out +=
                &format!("constexpr {name} k{prefix}{} = {value};\n", &constant_name(&flag)[1..]);
        }
        out.push('\n');
    }
    Ok(out)
}

fn comment(attributes: &[Attribute], indent: &str) -> String {
    let line = |attribute: &Attribute| match &attribute.meta {
        Meta::NameValue(syn::MetaNameValue {
            value: Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }),
            ..
        }) => Some(format!("{indent}//{}\n", text.value())),
        _ => None,
    };
    attributes.iter().filter_map(line).collect()
}

/// `MAX_RANKS` becomes `kMaxRanks`.
fn constant_name(name: &Ident) -> String {
    let word = |word: &str| word[..1].to_string() + &word[1..].to_lowercase();
    format!("k{}", name.to_string().split('_').map(word).collect::<String>())
}

fn parameter(input: &FnArg) -> Result<String> {
    if let FnArg::Typed(input) = input
        && let Pat::Ident(name) = &*input.pat
    {
        return declare(&input.ty, &name.ident.to_string());
    }
    Err("a parameter needs a plain name".into())
}

/// A C++ declaration of `name`. Counts that are `usize` in Rust are 32 bits in kernels.
fn declare(of: &Type, name: &str) -> Result<String> {
    match of {
        Type::Array(array) => declare(&array.elem, &format!("{name}[{}]", expression(&array.len)?)),
        Type::Reference(reference) => declare(&reference.elem, &format!("const& {name}")),
        Type::Path(path) => {
            let rust = path.path.require_ident()?.to_string();
            let cpp = match &rust[..] {
                "usize" | "AtomicU32" => "u32",
                "AtomicU64" => "u64",
                "f32" => "float",
                same => same,
            };
            Ok(format!("{cpp} {name}"))
        }
        _ => Err(format!("the type of {name} has no C++ form").into()),
    }
}

/// Translates an expression. Operands get parentheses, since the two languages rank their operators
/// differently.
fn expression(expr: &Expr) -> Result<String> {
    let operand = |expr: &Expr| -> Result<String> {
        let text = expression(expr)?;
        let mut inner = expr;
        while let Expr::Paren(paren) = inner {
            inner = &paren.expr;
        }
        Ok(if matches!(inner, Expr::Binary(_) | Expr::If(_)) { format!("({text})") } else { text })
    };
    let block = |block: &syn::Block| match &block.stmts[..] {
        [Stmt::Expr(value, None)] => operand(value),
        _ => Err("a block must be one expression".into()),
    };
    Ok(match expr {
        Expr::Paren(inner) => expression(&inner.expr)?,
        Expr::Lit(syn::ExprLit { lit: Lit::Int(int), .. }) => match int.suffix() {
            "" => int.to_string(),
            suffix => format!("{suffix}{{{}}}", int.base10_digits()),
        },
        Expr::Path(path) => {
            match &Vec::from_iter(path.path.segments.iter().map(|part| &part.ident))[..] {
                [integer, max] if *max == "MAX" => format!("static_cast<{integer}>(-1)"),
                [name] if name.to_string().starts_with(char::is_uppercase) => constant_name(name),
                [name] => name.to_string(),
                _ => return Err("a path has no C++ form".into()),
            }
        }
        Expr::Binary(binary) => {
            let operator = quote::ToTokens::to_token_stream(&binary.op);
            format!("{} {operator} {}", operand(&binary.left)?, operand(&binary.right)?)
        }
        Expr::Cast(cast) => {
            format!("static_cast<{}>({})", declare(&cast.ty, "")?.trim(), expression(&cast.expr)?)
        }
        Expr::Call(call) => {
            let arguments: Vec<_> = call.args.iter().map(expression).collect::<Result<_>>()?;
            format!("{}({})", expression(&call.func)?, arguments.join(", "))
        }
        Expr::Field(syn::ExprField { base, member: syn::Member::Named(name), .. }) => {
            format!("{}.{name}", operand(base)?)
        }
        Expr::Block(inner) => block(&inner.block)?,
        Expr::If(syn::ExprIf { cond, then_branch, else_branch: Some((_, otherwise)), .. }) => {
            format!("{} ? {} : {}", operand(cond)?, block(then_branch)?, expression(otherwise)?)
        }
        _ => return Err("an expression has no C++ form".into()),
    })
}
