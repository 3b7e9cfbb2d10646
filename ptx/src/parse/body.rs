//! The statements of a function's body.

use std::collections::HashMap;

use super::constant;
use super::cursor::{Cursor, Parsed, SyntaxError};
use super::declaration::{self, starts_declaration};
use super::lexer::{Kind, Lexer};
use super::module::function_name;
use super::operand::OperandReader;
use super::scopes::Scopes;
use crate::syntax::{
    Body, FunctionId, Guard, Instruction, Module, Operand, SourceLine, Space, Symbol, Variable,
    VariableId,
};

impl Module {
    /// Reads a function's body, in time and memory that are linear in its length. A function that
    /// is only declared has no instructions.
    ///
    /// # Errors
    ///
    /// If a statement is malformed, or uses a name that was not declared.
    pub fn body(&self, function: FunctionId) -> Result<Body<'_>, SyntaxError> {
        let function = &self[function];
        let lexer = match &function.body {
            Some(span) => Lexer::new(&self.text[..span.place.end], span.place.start, span.line),
            None => Lexer::new("", 0, 1),
        };
        let mut reader = BodyReader {
            module: self,
            cursor: Cursor::new(lexer),
            scopes: Scopes::default(),
            body: Body::default(),
            source: None,
            inlined_at: HashMap::new(),
        };
        reader.open_block()?;
        reader.body.parameters = reader.declare_parameters(&function.parameters);
        reader.body.results = reader.declare_parameters(&function.results);
        while reader.cursor.token.kind != Kind::End {
            reader.statement()?;
        }
        reader.scopes.close()?;
        Ok(Body { registers: reader.scopes.registers, labels: reader.scopes.labels, ..reader.body })
    }
}

struct BodyReader<'a> {
    module: &'a Module,
    cursor: Cursor<'a>,
    scopes: Scopes<'a>,
    body: Body<'a>,
    /// What the last `.loc` said.
    source: Option<SourceLine>,
    /// The call that each position was inlined into, as the last `.loc` of that position said.
    inlined_at: HashMap<Position, Option<usize>>,
}

/// A place in the source, as a `.loc` gives it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Position {
    file: u32,
    line: u32,
    column: u32,
}

impl Position {
    fn parse(cursor: &mut Cursor<'_>) -> Parsed<Self> {
        Ok(Self {
            file: constant::count(cursor)?,
            line: constant::count(cursor)?,
            column: constant::count(cursor)?,
        })
    }

    fn source_line(self, inlined_at: Option<usize>) -> SourceLine {
        SourceLine { file: self.file, line: self.line, inlined_at }
    }
}

impl<'a> BodyReader<'a> {
    fn open_block(&mut self) -> Parsed<()> {
        if self.scopes.open() { Ok(()) } else { Err(self.cursor.too_deep()) }
    }

    fn declare_parameters(&mut self, parameters: &'a [Variable]) -> Vec<Operand<'a>> {
        let mut operands = Vec::new();
        for parameter in parameters {
            let meaning = if parameter.space == Space::Reg {
                let components = (parameter.size / parameter.element.size()).clamp(1, 8);
                self.scopes.new_registers(parameter.element, components)
            } else {
                self.add_variable(parameter.clone())
            };
            self.scopes.declare(&parameter.name, meaning.clone());
            operands.push(meaning);
        }
        operands
    }

    fn add_variable(&mut self, variable: Variable) -> Operand<'a> {
        self.body.variables.push(variable);
        Operand::Symbol { symbol: Symbol::InBody(self.body.variables.len() - 1), offset: 0 }
    }

    fn statement(&mut self) -> Parsed<()> {
        let token = self.cursor.token;
        match token.text {
            ";" => self.cursor.expect(";"),
            "{" => self.cursor.expect("{").and_then(|()| self.open_block()),
            "}" => self.cursor.expect("}").and_then(|()| self.scopes.close()),
            ".loc" => self.location(),
            ".pragma" => self.pragma(),
            word if starts_declaration(word) => self.declaration(),
            _ if token.kind == Kind::Name && self.cursor.second().text == ":" => self.label(),
            _ => self.instruction(),
        }
    }

    fn pragma(&mut self) -> Parsed<()> {
        self.cursor.expect(".pragma")?;
        self.cursor.separated(|cursor| cursor.expect_kind(Kind::String, "a string"))?;
        self.cursor.expect(";")
    }

    /// Reads a `.loc`, which has no semicolon.
    fn location(&mut self) -> Parsed<()> {
        let cursor = &mut self.cursor;
        cursor.expect(".loc")?;
        let position = Position::parse(cursor)?;
        let mut inlined_at = None;
        while cursor.eat(",") {
            if cursor.eat("inlined_at") {
                let call = Position::parse(cursor)?;
                let outer = self.inlined_at.get(&call).copied().flatten();
                inlined_at = Some(self.body.inlined_calls.len());
                self.body.inlined_calls.push(call.source_line(outer));
            } else {
                cursor.expect("function_name")?;
                if cursor.eat_kind(Kind::Directive).is_none() {
                    cursor.expect_kind(Kind::Name, "a label")?;
                }
                constant::offset(cursor)?;
            }
        }
        self.inlined_at.insert(position, inlined_at);
        // Line 0 marks code that the compiler made up.
        self.source = (position.line != 0).then(|| position.source_line(inlined_at));
        Ok(())
    }

    fn declaration(&mut self) -> Parsed<()> {
        let module = self.module;
        if let Some(indices) = module.static_variables.get(&self.cursor.token.start) {
            for id in indices.clone().map(VariableId) {
                let symbol = Symbol::Variable(id);
                self.scopes.declare(&module[id].name, Operand::Symbol { symbol, offset: 0 });
            }
            // It is read again, rather than skipped, so that its braces are known to match.
            let lookup = |name: &str| module.symbols.get(name).copied();
            return declaration::statement(&mut self.cursor, &lookup).map(drop);
        }
        let head = declaration::head(&mut self.cursor)?;
        if !matches!(head.space, Space::Reg | Space::Param | Space::Local | Space::Shared) {
            return Err(self.cursor.error("such a variable cannot be declared here"));
        }
        loop {
            let name = self.cursor.token.text;
            if head.space == Space::Reg {
                self.cursor.expect_kind(Kind::Name, "a name")?;
                if self.cursor.eat("<") {
                    self.scopes.declare_family(name, head, constant::count(&mut self.cursor)?);
                    self.cursor.expect(">")?;
                } else {
                    let meaning = self.scopes.new_registers(head.element, head.components);
                    self.scopes.declare(name, meaning);
                }
            } else {
                let variable = declaration::variable(&mut self.cursor, head, &|_| None)?;
                let meaning = self.add_variable(variable);
                self.scopes.declare(name, meaning);
            }
            if !self.cursor.eat(",") {
                return self.cursor.expect(";");
            }
        }
    }

    /// Reads a name and its colon, which mark either a place or a list of targets.
    fn label(&mut self) -> Parsed<()> {
        let name = self.cursor.advance().text;
        self.cursor.expect(":")?;
        let targets = if self.cursor.eat(".branchtargets") {
            let names =
                self.cursor.separated(|cursor| cursor.expect_kind(Kind::Name, "a label"))?;
            names.into_iter().map(|name| self.scopes.branch_to(name)).collect()
        } else if self.cursor.eat(".calltargets") {
            self.cursor.separated(|cursor| function_name(cursor, self.module))?;
            Vec::new()
        } else if self.cursor.eat(".callprototype") {
            while !matches!(self.cursor.token.text, ";" | "{" | "}" | "") {
                self.cursor.advance();
            }
            Vec::new()
        } else {
            self.scopes.declare_label(name, self.body.instructions.len());
            return Ok(());
        };
        self.scopes.declare(name, Operand::Targets(self.body.targets.len()));
        self.body.targets.push(targets);
        self.cursor.expect(";")
    }

    fn instruction(&mut self) -> Parsed<()> {
        let cursor = &mut self.cursor;
        let mut reader = OperandReader {
            module: self.module,
            variables: &self.body.variables,
            scopes: &mut self.scopes,
        };
        let mut guard = None;
        if cursor.eat("@") {
            let runs_if = !cursor.eat("!");
            guard = Some(Guard { register: reader.register(cursor)?, runs_if });
        }
        let opcode = cursor.expect_kind(Kind::Name, "an instruction")?;
        let mut modifiers = Vec::new();
        while let Some(modifier) = cursor.eat_kind(Kind::Directive) {
            modifiers.push(modifier.text);
        }
        let operands = match opcode.text {
            _ if cursor.is_at(";") => Vec::new(),
            "bra" => {
                let name = cursor.expect_kind(Kind::Name, "a label")?;
                vec![Operand::Label(reader.scopes.branch_to(name))]
            }
            "call" => cursor.separated(|cursor| reader.of_call(cursor))?,
            _ => cursor.separated(|cursor| reader.operand(cursor))?,
        };
        cursor.expect(";")?;
        self.body.instructions.push(Instruction {
            guard,
            opcode: opcode.text,
            modifiers,
            operands,
            line: opcode.line,
            source: self.source,
        });
        Ok(())
    }
}
