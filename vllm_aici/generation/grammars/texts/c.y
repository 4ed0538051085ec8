// C99 without typedef, and with no preprocessing but #include. A typedef changes how later text
// parses, which no grammar can follow. This is yacc because its lexer keeps `int x` from `intx`.
%start file
%%
SKIP : "/[ \t\n]+/" | "/(?u)/\*([^*]|\*+[^*/])*\*+//" | "/(?u)//[^\r\n\\]*\n/" ;

NAME    : "/_?[a-z][A-Za-z0-9_]*|[A-Z][A-Za-z0-9_]*/" ;
INTEGER : "/(0[0-7]*|[1-9][0-9]*|0[xX][0-9a-fA-F]+)([uU]?(l|L|ll|LL)?)/" ;
FLOAT   : "/([0-9]+\.[0-9]+([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)[fFlL]?/" ;
CHAR    : "/'([ -&(-\[\]-~]|\\[abfnrtv0'\x22\\])'/" ;
STRING  : '/"((?u:[^"\\\x00-\x1f])|\\[abfnrtv0\x27"\\])*"/' ;
INCLUDE : '/#include ?(<[\w./]+>|"[\w./]+")\n/' ;

// Never used, but a literal is not a NAME.
reserved : "typedef" | "auto" | "register" | "restrict" | "offsetof" ;

file     : includes externals ;
includes : | includes INCLUDE ;
externals : external | externals external ;
external : declaration | specifiers pointer NAME "(" parameters ")" block ;

declaration : specifiers declared ";" | aggregate ";" ;
declared    : initialized | declared "," initialized ;
initialized : declarator | declarator "=" initializer ;
initializer : assignment | "{" initializers "}" | "{" initializers "," "}" ;
initializers : designated | initializers "," designated ;
designated  : initializer | "." NAME "=" initializer | "[" conditional "]" "=" initializer ;

specifiers : qualified | storage qualified ;
storage    : "static" | "extern" | "inline" | "static" "inline" ;
qualified  : type | qualifier type ;
qualifier  : "const" | "volatile" ;
type : "void" | "float" | "double" | "long" "double" | integer | sign | sign integer
     | tag NAME | "enum" NAME | aggregate ;
sign    : "signed" | "unsigned" ;
integer : "char" | "int" | width | width "int" ;
width   : "short" | "long" | "long" "long" ;
tag     : "struct" | "union" ;
aggregate : tag NAME "{" members "}" | "enum" NAME "{" enumerators "}" | "enum" "{" enumerators "}" ;
members : member | members member ;
member  : qualified fields ";" ;
fields  : declarator | fields "," declarator ;
enumerators : enumerator | enumerators "," enumerator ;
enumerator  : NAME | NAME "=" conditional ;

pointer    : | pointer "*" | pointer "*" qualifier ;
declarator : pointer direct ;
direct : NAME | "(" "*" declarator ")" | direct "[" "]" | direct "[" conditional "]"
       | direct "(" parameters ")" ;
parameters : | parameter_list | parameter_list "," "..." ;
parameter_list : parameter | parameter_list "," parameter ;
parameter : qualified declarator | type_name ;
type_name : qualified pointer ;

block : "{" items "}" ;
items : | items declaration | items statement ;
statement : block | optional ";"
          | "if" "(" expression ")" statement
          | "if" "(" expression ")" statement "else" statement
          | "switch" "(" expression ")" statement
          | "case" conditional ":" statement | "default" ":" statement | NAME ":" statement
          | "while" "(" expression ")" statement
          | "do" statement "while" "(" expression ")" ";"
          | "for" "(" optional ";" optional ";" optional ")" statement
          | "for" "(" qualified declared ";" optional ";" optional ")" statement
          | "return" optional ";" | "break" ";" | "continue" ";" | "goto" NAME ";" ;

optional    : | expression ;
expression  : assignment | expression "," assignment ;
assignment  : conditional | unary assign assignment ;
assign      : "=" | "+=" | "-=" | "*=" | "/=" | "%=" | "&=" | "|=" | "^=" | "<<=" | ">>=" ;
conditional : binary | binary "?" expression ":" conditional ;
// Precedence does not change which texts are valid, so one level is enough.
binary   : cast | binary operator cast ;
operator : "+" | "-" | "*" | "/" | "%" | "<<" | ">>" | "<" | ">" | "<=" | ">=" | "==" | "!="
         | "&" | "|" | "^" | "&&" | "||" ;
cast   : unary | "(" type_name ")" cast ;
unary  : postfix | INTEGER | FLOAT | CHAR | strings | "++" unary | "--" unary | prefix cast
       | "sizeof" unary | "sizeof" "(" type_name ")" ;
prefix : "&" | "*" | "+" | "-" | "~" | "!" ;
strings : STRING | strings STRING ;
postfix : NAME | "(" expression ")" | postfix "[" expression "]" | postfix "(" ")"
        | postfix "(" expression ")" | postfix "." NAME | postfix "->" NAME
        | postfix "++" | postfix "--" ;
