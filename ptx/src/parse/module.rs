//! The statements outside any function.

use std::collections::HashMap;

use super::constant;
use super::cursor::{Cursor, Parsed, SyntaxError};
use super::declaration::{self, is_linkage, starts_declaration};
use super::lexer::{Kind, Lexer, Token};
use crate::syntax::{
    Function, FunctionId, LaunchBounds, Module, ParameterList, Span, Symbol, Target, Variable,
    VariableId, Version,
};

impl Module {
    /// Reads all of `text` but the bodies of its functions, in time and memory that are linear in
    /// its length.
    ///
    /// # Errors
    ///
    /// If a statement outside the functions is not understood, or a body does not end.
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let mut reader = ModuleReader {
            cursor: Cursor::new(Lexer::new(text, 0, 1)),
            module: Module::default(),
            aliases: HashMap::new(),
        };
        while reader.cursor.token.kind != Kind::End {
            reader.statement()?;
        }
        reader.resolve_aliases();
        Ok(Self { text: text.to_owned(), ..reader.module })
    }
}

struct ModuleReader<'a> {
    cursor: Cursor<'a>,
    module: Module,
    /// The function that each alias stands for.
    aliases: HashMap<Symbol, Symbol>,
}

impl<'a> ModuleReader<'a> {
    fn statement(&mut self) -> Parsed<()> {
        let start = self.cursor.clone();
        while is_linkage(self.cursor.token.text) {
            self.cursor.advance();
        }
        match self.cursor.advance().text {
            ".version" => self.module.version = Some(self.version()?),
            ".target" => self.module.target = Some(self.target()?),
            ".address_size" => self.module.address_size = Some(constant::count(&mut self.cursor)?),
            ".file" => self.file()?,
            ".section" => self.cursor.skip_past("}")?,
            ".pragma" => self.cursor.skip_past(";")?,
            ".alias" => self.alias()?,
            ".entry" => self.function(true)?,
            ".func" => self.function(false)?,
            ";" => {}
            word if starts_declaration(word) => {
                self.cursor = start;
                self.variables()?;
            }
            _ => return Err(start.expected("a directive, such as `.entry`")),
        }
        Ok(())
    }

    fn version(&mut self) -> Parsed<Version> {
        let token = self.cursor.token;
        let numbers = token.text.split_once('.');
        let number = numbers.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
        let number = number.ok_or_else(|| self.cursor.expected("a version, such as 8.0"))?;
        self.cursor.advance();
        Ok(Version { number, place: token.start..token.end() })
    }

    fn target(&mut self) -> Parsed<Target> {
        let mut target = None;
        let mut options = Vec::new();
        for token in self.cursor.separated(|cursor| cursor.expect_kind(Kind::Name, "a target"))? {
            match architecture(token) {
                Some(named) => target = Some(named),
                None => options.push(token.text.to_owned()),
            }
        }
        let target = target.filter(|_| self.module.target.is_none());
        let target =
            target.ok_or_else(|| self.cursor.error("expected one target, such as sm_90"))?;
        Ok(Target { options, ..target })
    }

    /// Reads a number, a path in one or two parts, and perhaps a time and a size.
    fn file(&mut self) -> Parsed<()> {
        let number = constant::count(&mut self.cursor)?;
        let unquoted = |token: Token<'a>| &token.text[1..token.text.len() - 1];
        let mut path = unquoted(self.cursor.expect_kind(Kind::String, "a path")?).to_owned();
        if let Some(name) = self.cursor.eat_kind(Kind::String) {
            path = format!("{path}/{}", unquoted(name));
        }
        while self.cursor.eat(",") {
            constant::count::<u64>(&mut self.cursor)?;
        }
        self.module.files.insert(number, path);
        Ok(())
    }

    fn alias(&mut self) -> Parsed<()> {
        let alias = function_name(&mut self.cursor, &self.module)?;
        self.cursor.expect(",")?;
        let function = function_name(&mut self.cursor, &self.module)?;
        self.aliases.insert(alias, function);
        self.cursor.expect(";")
    }

    /// Makes every use of an alias name its function instead.
    fn resolve_aliases(&mut self) {
        let addresses = self.module.variables.iter_mut().flat_map(|v| &mut v.initial.addresses);
        let in_values = addresses.map(|address| &mut address.symbol);
        for symbol in self.module.symbols.values_mut().chain(in_values) {
            *symbol = self.aliases.get(symbol).copied().unwrap_or(*symbol);
        }
    }

    fn variables(&mut self) -> Parsed<()> {
        let head = declaration::head(&mut self.cursor)?;
        loop {
            // The name is known before its value is read, as a variable may point to itself.
            let name = self.cursor.token.text;
            let next = VariableId(self.module.variables.len());
            let symbols = &mut self.module.symbols;
            let symbol = *symbols.entry(name.to_owned()).or_insert(Symbol::Variable(next));
            let lookup = |name: &str| symbols.get(name).copied();
            let variable = declaration::variable(&mut self.cursor, head, &lookup)?;
            match symbol {
                Symbol::Variable(id) if id == next => self.module.variables.push(variable),
                Symbol::Variable(_) if variable.is_extern => {}
                Symbol::Variable(id) if self.module[id].is_extern => {
                    self.module.variables[id.0] = variable;
                }
                _ => return Err(self.cursor.error(format!("{name} is defined twice"))),
            }
            if !self.cursor.eat(",") {
                return self.cursor.expect(";");
            }
        }
    }

    /// Reads what follows `.entry` or `.func`.
    fn function(&mut self, is_kernel: bool) -> Parsed<()> {
        if self.cursor.eat(".attribute") {
            declaration::skip_attribute(&mut self.cursor)?;
        }
        let mut results = Vec::new();
        if !is_kernel && self.cursor.is_at("(") {
            (results, _) = self.parameters()?;
        }
        let what = if is_kernel { "the kernel's name" } else { "the function's name" };
        let name = self.cursor.expect_kind(Kind::Name, what)?;
        let (parameters, list) = match self.cursor.is_at("(") {
            true => self.parameters()?,
            false => (Vec::new(), ParameterList::Absent { name_end: name.end() }),
        };
        let bounds = self.bounds()?;
        let mut body = None;
        if self.cursor.is_at("{") {
            body = Some(self.skim_body()?);
        } else if !self.cursor.eat(";") && self.cursor.token.kind != Kind::Directive {
            // ptxas takes a declaration with no semicolon, if another statement follows.
            return Err(self.cursor.expected("a body"));
        }
        self.add_function(
            name.line,
            Function {
                name: name.text.to_owned(),
                is_kernel,
                parameters,
                results,
                bounds,
                body,
                parameter_lists: vec![list],
            },
        )
    }

    fn add_function(&mut self, line: u32, mut function: Function) -> Parsed<()> {
        let functions = &mut self.module.functions;
        let next = Symbol::Function(FunctionId(functions.len()));
        let symbol = *self.module.symbols.entry(function.name.clone()).or_insert(next);
        match symbol {
            _ if symbol == next => functions.push(function),
            Symbol::Function(id) if !(functions[id.0].is_defined() && function.is_defined()) => {
                let known = &mut functions[id.0];
                known.parameter_lists.append(&mut function.parameter_lists);
                if function.is_defined() {
                    function.parameter_lists = std::mem::take(&mut known.parameter_lists);
                    *known = function;
                }
            }
            _ => return Err(SyntaxError::new(line, format!("{} is defined twice", function.name))),
        }
        Ok(())
    }

    /// Reads a list in parentheses.
    fn parameters(&mut self) -> Parsed<(Vec<Variable>, ParameterList)> {
        self.cursor.expect("(")?;
        let mut parameters = Vec::new();
        if !self.cursor.is_at(")") {
            parameters = self.cursor.separated(|cursor| {
                let head = declaration::head(cursor)?;
                declaration::variable(cursor, head, &|_| None)
            })?;
        }
        let close = self.cursor.token.start;
        if !self.cursor.eat(")") {
            return Err(self.cursor.expected("`,` or `)` after a parameter"));
        }
        Ok((parameters, ParameterList::Present { close }))
    }

    /// Reads the directives between a function's parameters and its body.
    fn bounds(&mut self) -> Parsed<LaunchBounds> {
        let mut bounds = LaunchBounds::default();
        let cursor = &mut self.cursor;
        while cursor.token.kind == Kind::Directive && !starts_statement(cursor.token.text) {
            match cursor.advance().text {
                ".maxntid" => {
                    bounds.max_threads = shape(cursor)?.into_iter().reduce(u32::saturating_mul);
                }
                ".reqntid" => bounds.required_threads = Some(shape(cursor)?),
                ".reqnctapercluster" => bounds.cluster = Some(shape(cursor)?),
                ".explicitcluster" => bounds.needs_cluster = true,
                ".blocksareclusters" => bounds.grid_counts_clusters = true,
                ".maxclusterrank" => bounds.max_cluster_blocks = Some(constant::count(cursor)?),
                ".pragma" => cursor.skip_past(";")?,
                // The others, such as `.maxnreg 32` and `.noreturn`, are for the compiler.
                _ if cursor.token.kind == Kind::Number => _ = shape(cursor)?,
                _ => {}
            }
        }
        Ok(bounds)
    }

    /// Finds the end of a body. On the way it reads the body's `.global` and `.const` variables,
    /// which last as long as the module.
    fn skim_body(&mut self) -> Parsed<Span> {
        let mut previous = self.cursor.advance();
        let (start, line) = (previous.end(), previous.line);
        let mut depth = 1usize;
        loop {
            match self.cursor.token.text {
                "" => return Err(self.cursor.expected("`}`")),
                "{" => depth += 1,
                "}" => depth -= 1,
                // After an opcode or another directive, these are modifiers.
                ".global" | ".const" if !matches!(previous.kind, Kind::Name | Kind::Directive) => {
                    self.static_variables()?;
                    continue;
                }
                _ => {}
            }
            previous = self.cursor.advance();
            if depth == 0 {
                return Ok(Span { place: start..previous.start, line });
            }
        }
    }

    fn static_variables(&mut self) -> Parsed<()> {
        let (start, first) = (self.cursor.token.start, self.module.variables.len());
        let lookup = |name: &str| self.module.symbols.get(name).copied();
        let variables = declaration::statement(&mut self.cursor, &lookup)?;
        self.module.variables.extend(variables);
        self.module.static_variables.insert(start, first..self.module.variables.len());
        Ok(())
    }
}

pub(super) fn function_name(cursor: &mut Cursor<'_>, module: &Module) -> Parsed<Symbol> {
    let Some(&symbol @ Symbol::Function(_)) = module.symbols.get(cursor.token.text) else {
        return Err(cursor.expected("a function that was declared"));
    };
    cursor.advance();
    Ok(symbol)
}

/// Whether a directive starts a statement outside any function, and so ends a function's header.
fn starts_statement(directive: &str) -> bool {
    starts_declaration(directive)
        || matches!(directive, ".entry" | ".func" | ".file" | ".section" | ".alias")
}

fn architecture(token: Token<'_>) -> Option<Target> {
    let name = token.text.strip_prefix("sm_").or_else(|| token.text.strip_prefix("compute_"))?;
    let number = name.strip_suffix(['a', 'f']).unwrap_or(name);
    Some(Target {
        architecture: number.parse().ok()?,
        suffix: name[number.len()..].chars().next(),
        options: Vec::new(),
        place: token.start..token.end(),
    })
}

/// Reads one to three numbers with commas between them.
fn shape(cursor: &mut Cursor<'_>) -> Parsed<[u32; 3]> {
    let mut shape = [constant::count(cursor)?, 1, 1];
    for size in &mut shape[1..] {
        if cursor.eat(",") {
            *size = constant::count(cursor)?;
        }
    }
    Ok(shape)
}
